fn main() -> std::process::ExitCode {
    let launcher = match std::env::current_exe() {
        Ok(program) => kvcache::Launcher { program, args: Vec::new() },
        Err(error) => {
            eprintln!("kvcache: cannot find its own program: {error}");
            return std::process::ExitCode::FAILURE;
        }
    };
    kvcache::main(&launcher, std::env::args_os().skip(1)).into()
}
