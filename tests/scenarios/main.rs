//! Every scenario. Each file covers one topic and lists its own in `all`.

mod cluster_ip;

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut scenarios = Vec::new();
    scenarios.extend(cluster_ip::all());
    shunt_lab::runner::main(scenarios)
}
