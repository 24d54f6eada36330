fn main() -> std::process::ExitCode {
    shunt::run()
}
