//! `--profile` and `zellige compare`

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use zellige::onnx::builder::ModelBuilder;
use zellige::profile::Profile;
use zellige::{DType, Target, Tensor, files};

const NODES: usize = 400;
const COMMANDS: [&str; 3] = [
    "op scatter_sum rows.npz -o out.npz",
    "run model.onnx graph.npz -o out.npz",
    "train gcn graph.npz --epochs 2",
];

/// A folder with inputs for each command, and a target on which none fits.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let (x, y) = (
            Tensor::uniform(&[NODES, 8], 0.0, 1.0, 1),
            Tensor::random_index(&[NODES], 3, 2),
        );
        let (edges, mask) = (
            Tensor::random_index(&[2, 900], NODES, 3),
            Tensor::full(DType::Bool, &[NODES], 1.0),
        );
        files::write(
            folder.path("rows.npz"),
            &[("src", &x), ("index", &Tensor::random_index(&[8], 3, 2))],
        )
        .unwrap();
        let masks = ["train_mask", "val_mask", "test_mask"].map(|name| (name, &mask));
        files::write(
            folder.path("graph.npz"),
            &[[("x", &x), ("y", &y), ("edge_index", &edges)], masks].concat(),
        )
        .unwrap();
        let model = ModelBuilder::new(18)
            .input("x", DType::F32, &[NODES, 8])
            .node("Relu", &["x"], &["z"], &[]);
        fs::write(folder.path("model.onnx"), model.output("z").to_bytes()).unwrap();
        let tiny = Target::default().with_tiles(4).with_tile_bytes(2048);
        fs::write(folder.path("tiny.toml"), tiny.to_toml().unwrap()).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns stdout after a success, and else stderr.
    fn run(&self, status: i32, line: &str) -> String {
        let output = Command::new(env!("CARGO_BIN_EXE_zellige"))
            .args(line.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert_eq!(
            output.status.code(),
            Some(status),
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(if status == 0 { output.stdout } else { output.stderr }).unwrap()
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(0, &format!("{line} --json"))).unwrap()
    }

    fn profile(&self, name: &str) -> Profile {
        Profile::load(self.path(name)).unwrap()
    }
}

#[test]
fn a_profile_has_the_figures_of_its_command_and_changes_no_result() {
    for command in COMMANDS {
        let folder = Folder::new();
        let (plain, outputs) = (folder.json(command), fs::read(folder.path("out.npz")).ok());
        let profiled = folder.json(&format!("{command} --profile p.json"));
        for figure in ["cycles", "supersteps", "peak_tile_bytes", "test_accuracy"] {
            assert_eq!(profiled[figure], plain[figure], "{command}: {figure}");
        }
        assert_eq!(fs::read(folder.path("out.npz")).ok(), outputs);
        let profile = folder.profile("p.json");
        assert_eq!(plain["cycles"], profile.cycles().unwrap());
        assert_eq!(plain["peak_tile_bytes"], profile.memory.peak_tile_bytes);
    }
}

#[test]
fn a_model_that_does_not_fit_is_refused_and_gets_its_profile() {
    for command in COMMANDS {
        let folder = Folder::new();
        let refusal = folder.run(2, &format!("{command} --target tiny.toml --profile p.json"));
        let profile = folder.profile("p.json");
        assert!(
            refusal.contains(&format!("does not fit: tile {}", profile.memory.fullest_tile)),
            "{refusal}"
        );
        assert!(
            refusal.contains(&format!("needs {} bytes", profile.memory.peak_tile_bytes)),
            "{refusal}"
        );
        assert!(!folder.path("out.npz").exists());
    }
}

#[test]
fn advice_is_printed_as_flags_that_keep_their_promise() {
    let command = "train gcn graph.npz --epochs 1 --tiles 2";
    let folder = Folder::new();
    let text = folder.run(0, &format!("{command} --profile p.json"));
    assert!(text.contains("--chips 2"), "{text}");
    for remedy in folder.profile("p.json").advice.unwrap().remedies {
        let real = folder.json(&format!("{command} {}", remedy.line))["cycles"]
            .as_f64()
            .unwrap();
        assert!(
            (real / remedy.after.cycles.unwrap() as f64 - 1.0).abs() <= 0.05,
            "{real}: {remedy:?}"
        );
    }
}

#[test]
fn inspect_profiles_memory_alone() {
    let folder = Folder::new();
    for (target, fits) in [("mk2", true), ("tiny.toml", false)] {
        let figures = folder.json(&format!("inspect model.onnx --target {target} --profile p.json"));
        let profile = folder.profile("p.json");
        assert_eq!(figures["peak_tile_bytes"], profile.memory.peak_tile_bytes);
        assert_eq!(
            (profile.fits(), profile.run, &profile.title[..]),
            (fits, None, "model.onnx")
        );
    }
    assert!(folder.run(0, "inspect model.onnx --profile p.html").contains("p.html"));
    assert!(
        fs::read_to_string(folder.path("p.html"))
            .unwrap()
            .starts_with("<!doctype html>")
    );
}

#[test]
fn bad_destinations_are_refused_before_any_work() {
    let folder = Folder::new();
    fs::rename(folder.path("tiny.toml"), folder.path("target.json")).unwrap();
    let cases = [
        ("p.txt", "must end in .html"),
        ("missing/p.html", "there is no folder"),
        ("./target.json", "would replace the input"),
    ];
    for command in COMMANDS.into_iter().chain(["inspect model.onnx"]) {
        for (destination, cause) in cases {
            let refusal = folder.run(2, &format!("{command} --target target.json --profile {destination}"));
            assert!(
                refusal.contains(cause) && !refusal.contains("does not fit"),
                "{command}: {refusal}"
            );
        }
    }
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 4);
}

#[cfg(unix)]
#[test]
fn a_link_leads_the_profile_over_no_input_or_output() {
    let folder = Folder::new();
    for (link, file) in [("in.json", "rows.npz"), ("out.json", "out.npz")] {
        std::os::unix::fs::symlink(file, folder.path(link)).unwrap();
    }
    let refusal = |link: &str| folder.run(2, &format!("{} --profile {link}", COMMANDS[0]));
    assert!(refusal("in.json").contains("would replace"));
    assert!(refusal("out.json").contains("leads to no file"));
    folder.run(0, COMMANDS[0]);
    assert!(refusal("out.json").contains("would replace"));
}

#[test]
fn another_refusal_writes_no_profile() {
    let folder = Folder::new();
    folder.run(2, "op scatter_sum rows.npz --set dim_size=1 --profile p.html");
    folder.run(2, "op scatter_max rows.npz -o out.npy --profile p.html");
    assert!(!folder.path("p.html").exists());
}

#[test]
fn compare_shows_what_changed() {
    let folder = Folder::new();
    let profile = |flags: &str| {
        folder.json(&format!("train gcn graph.npz --epochs 1 {flags}"))["cycles"]
            .as_i64()
            .unwrap()
    };
    let (before, after) = (
        profile("--tiles 2 --profile a.json"),
        profile("--target mk2-indexed --profile b.json"),
    );
    let text = folder.run(0, "compare a.json b.json");
    for part in [
        "matmul in conv1",
        "plan of",
        "mk2-indexed is a what-if machine",
        "modelled",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert!(folder.run(0, "compare a.json a.json").contains("\n0 of "));

    let cycles = |op: &Value| {
        ["compute", "sync", "exchange"]
            .iter()
            .filter_map(|phase| op["cost"][phase].as_i64())
            .sum::<i64>()
    };
    let json = folder.json("compare a.json b.json");
    let changes = json["ops"]
        .as_array()
        .unwrap()
        .iter()
        .map(|pair| cycles(&pair["after"]) - cycles(&pair["before"]));
    assert_eq!(changes.sum::<i64>(), after - before);

    folder.run(2, "train gcn graph.npz --target tiny.toml --profile c.json");
    let text = folder.run(0, "compare c.json a.json");
    assert!(text.contains("not run") && text.contains("live bytes before"), "{text}");
}

#[test]
fn compare_refuses_what_is_no_sound_profile() {
    let folder = Folder::new();
    folder.run(0, "op scatter_sum rows.npz --profile a.json");
    folder.run(0, "op scatter_sum rows.npz --profile a.trace.json");
    let sound = fs::read_to_string(folder.path("a.json")).unwrap();
    fs::write(folder.path("cut.json"), &sound[..sound.len() / 2]).unwrap();
    fs::write(
        folder.path("newer.json"),
        sound.replace(r#""version":1"#, r#""version":2"#),
    )
    .unwrap();
    let cases = [
        ("cut.json", "damaged"),
        ("newer.json", "format version 2"),
        ("a.trace.json", "not a JSON profile"),
        ("rows.npz", "not a JSON profile"),
        ("missing.json", "os error"),
    ];
    for (file, cause) in cases {
        let refusal = folder.run(2, &format!("compare a.json {file}"));
        assert!(refusal.contains(file) && refusal.contains(cause), "{refusal}");
    }
}
