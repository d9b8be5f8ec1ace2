//! The `zellige` command.

fn main() -> std::process::ExitCode {
    zellige_cli::run(std::env::args_os()).into()
}
