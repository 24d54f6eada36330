//! Every scenario. Each file covers one topic and lists its own in `all`.

mod affinity;
mod api_server;
mod bad_input;
mod chart;
mod cluster_ip;
mod command_line;
mod commands;
mod config_file;
mod differential;
mod doctor;
mod endpoints;
mod explain_config;
mod families;
mod fast_path_flows;
mod fast_path_lifecycle;
mod fast_path_networks;
mod fast_path_packets;
mod fast_path_picks;
mod fast_path_tc;
mod faults;
mod firewalls;
mod floods;
mod flows;
mod forward;
mod going_back;
mod health_check;
mod idle_connections;
mod iptables_tools;
mod ipvs;
mod ipvs_take_over;
mod load_balancer;
mod manifests;
mod masquerade;
mod metrics;
mod mirrors;
mod nat_order;
mod neighbours;
mod nftables_nodes;
mod node_port;
mod packets;
mod preflight;
mod real_nodes;
mod sctp;
mod servers;
mod shipping;
mod start_and_stop;
mod take_over;
mod traffic_policy;
mod upgrade;

fn main() -> anyhow::Result<std::process::ExitCode> {
    shunt_lab::runner::main(all)
}

fn all() -> Vec<shunt_lab::Scenario> {
    let mut scenarios = Vec::new();
    scenarios.extend(affinity::all());
    scenarios.extend(api_server::all());
    scenarios.extend(bad_input::all());
    scenarios.extend(chart::all());
    scenarios.extend(cluster_ip::all());
    scenarios.extend(differential::all());
    scenarios.extend(commands::all());
    scenarios.extend(doctor::all());
    scenarios.extend(endpoints::all());
    scenarios.extend(explain_config::all());
    scenarios.extend(families::all());
    scenarios.extend(fast_path_flows::all());
    scenarios.extend(fast_path_lifecycle::all());
    scenarios.extend(fast_path_networks::all());
    scenarios.extend(fast_path_packets::all());
    scenarios.extend(fast_path_picks::all());
    scenarios.extend(fast_path_tc::all());
    scenarios.extend(faults::all());
    scenarios.extend(firewalls::all());
    scenarios.extend(floods::all());
    scenarios.extend(flows::all());
    scenarios.extend(idle_connections::all());
    scenarios.extend(mirrors::all());
    scenarios.extend(upgrade::all());
    scenarios.extend(forward::all());
    scenarios.extend(going_back::all());
    scenarios.extend(health_check::all());
    scenarios.extend(iptables_tools::all());
    scenarios.extend(ipvs::all());
    scenarios.extend(ipvs_take_over::all());
    scenarios.extend(preflight::all());
    scenarios.extend(real_nodes::all());
    scenarios.extend(sctp::all());
    scenarios.extend(load_balancer::all());
    scenarios.extend(manifests::all());
    scenarios.extend(masquerade::all());
    scenarios.extend(nat_order::all());
    scenarios.extend(neighbours::all());
    scenarios.extend(nftables_nodes::all());
    scenarios.extend(node_port::all());
    scenarios.extend(packets::all());
    scenarios.extend(start_and_stop::all());
    scenarios.extend(command_line::all());
    scenarios.extend(config_file::all());
    scenarios.extend(metrics::all());
    scenarios.extend(servers::all());
    scenarios.extend(shipping::all());
    scenarios.extend(take_over::all());
    scenarios.extend(traffic_policy::all());
    scenarios
}
