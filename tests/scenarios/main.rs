//! Every scenario. Each file covers one topic and lists its own in `all`.

mod cluster_ip;
mod iptables_tools;
mod take_over;

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut scenarios = Vec::new();
    scenarios.extend(cluster_ip::all());
    scenarios.extend(iptables_tools::all());
    scenarios.extend(take_over::all());
    shunt_lab::runner::main(scenarios)
}
