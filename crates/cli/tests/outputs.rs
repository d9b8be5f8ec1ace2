//! What the command leaves behind when it cannot write, or is stopped.
#![cfg(unix)]

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;
use zellige::onnx::builder::ModelBuilder;
use zellige::{DType, Tensor, files};

const ZELLIGE: &str = env!("CARGO_BIN_EXE_zellige");
const NOBODY: u32 = 65534;

/// A folder with `x.npy`, and an `out.npy` that must survive.
fn folder_with(x: &Tensor) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    files::write(folder.path().join("x.npy"), &[("x", x)]).unwrap();
    fs::write(folder.path().join("out.npy"), "old").unwrap();
    folder
}

fn command(program: impl AsRef<Path>, folder: &TempDir, line: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.args(line.split(' ')).current_dir(folder);
    command
}

fn listing(folder: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<String> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[track_caller]
fn assert_refused(output: Output, cause: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && message.contains(cause), "{message}");
}

#[test]
fn a_profile_that_cannot_be_written_leaves_the_old_output() {
    let folder = folder_with(&[1f32, 2.].into());
    // The limit on a file's size has room for the array, and not for the page.
    let script = "trap '' XFSZ; ulimit -f 8; exec \"$0\" op log_softmax src=x.npy -o out.npy --profile p.html";
    let output = command("sh", &folder, "-c").args([script, ZELLIGE]).output().unwrap();
    assert_refused(output, "p.html");
    assert_eq!(fs::read(folder.path().join("out.npy")).unwrap(), b"old");
    assert_eq!(listing(&folder), ["out.npy", "x.npy"]);
}

#[test]
fn an_unwritable_folder_is_found_before_the_inputs_are_read() {
    let folder = tempfile::tempdir().unwrap();
    // Root can write anywhere, so it runs the command as another user, from where that user can reach it.
    let is_root = folder.path().metadata().unwrap().uid() == 0;
    let copy = folder.path().join("zellige");
    assert!(Command::new("cp").arg(ZELLIGE).arg(&copy).status().unwrap().success());
    fs::set_permissions(&folder, Permissions::from_mode(0o555)).unwrap();
    for flag in ["-o out.npy", "--profile p.html"] {
        let mut command = command(&copy, &folder, &format!("op log_softmax src=missing.npy {flag}"));
        if is_root {
            command.uid(NOBODY);
        }
        assert_refused(command.output().unwrap(), "no file can be made in .: permission denied");
    }
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn an_interrupted_write_leaves_no_temporary_file() {
    // A large output keeps its temporary file there for long enough to be seen.
    let folder = folder_with(&Tensor::zeros(DType::F32, &[4096, 4096]));
    let model = ModelBuilder::new(18)
        .input("x", DType::F32, &[4096, 4096])
        .node("Neg", &["x"], &["y"], &[])
        .output("y");
    fs::write(folder.path().join("m.onnx"), model.to_bytes()).unwrap();
    let before = listing(&folder);
    for signal in ["-INT", "-TERM"] {
        // The tests themselves may run with signals ignored, which a child would inherit.
        let mut run = command("env", &folder, "--default-signal");
        run.args([ZELLIGE, "run", "m.onnx", "x=x.npy", "-o", "out.npy"]);
        let mut child = run.stdout(Stdio::null()).spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            if listing(&folder).iter().any(|name| name.starts_with(".zellige-")) {
                let kill = format!("kill {signal} {}", child.id());
                Command::new("sh").args(["-c", &kill]).status().unwrap();
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert!(matches!(child.wait().unwrap().code(), Some(0 | 130)));
        assert_eq!(listing(&folder), before);
    }
}

#[test]
fn closed_streams_change_no_status() {
    let folder = folder_with(&[1f32, 2.].into());
    let closed = || std::io::pipe().unwrap().1;
    let cases = [
        ("op log_softmax src=x.npy", 0),
        ("op log_softmax src=missing.npy", 2),
        ("op --help", 0),
        ("--no-such-flag", 2),
    ];
    for (line, expected) in cases {
        let mut command = command(ZELLIGE, &folder, line);
        command.env("ZELLIGE_LOG", "trace").stdout(closed()).stderr(closed());
        assert_eq!(command.status().unwrap().code(), Some(expected), "{line}");
    }
}

#[test]
fn names_that_the_output_cannot_hold_are_refused() {
    let folder = folder_with(&[1f32, 2.].into());
    let model = ModelBuilder::new(18)
        .input("x", DType::F32, &[2])
        .node("Neg", &["x"], &["../up"], &[])
        .output("../up");
    fs::write(folder.path().join("m.onnx"), model.to_bytes()).unwrap();
    let run = |output: &str| {
        let line = format!("run m.onnx x=x.npy -o {output}");
        command(ZELLIGE, &folder, &line).output().unwrap()
    };
    assert_refused(run("y.npz"), "\"../up\" is a path that leads out");
    assert!(run("y.safetensors").status.success());
    assert_eq!(listing(&folder), ["m.onnx", "out.npy", "x.npy", "y.safetensors"]);
}
