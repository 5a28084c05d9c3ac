fn main() -> std::process::ExitCode {
    ikeep::cli::main()
}
