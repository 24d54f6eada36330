//! `cargo xtask demo --mode ebpf`, which checks each line that it prints.

use anyhow::Result;
use xshell::{Shell, cmd};

#[test]
fn it_shows_the_examples_and_a_connection_that_outlives_its_node() -> Result<()> {
    let (sh, demo) = (Shell::new()?, env!("CARGO_BIN_EXE_shunt-demo"));
    let printed = cmd!(sh, "{demo} --mode=ebpf --source=manifests ../examples").read()?;
    for line in ["and saw 198.51.100.10", "After node-b has died", "goes on with a1"] {
        assert!(printed.contains(line), "{printed}");
    }
    Ok(())
}
