use std::fs;

use serde_json::{Value, json};
use zellige_profile::{Error, Format, Profile, VERSION};

use crate::{HOSTILE, annotated, profile, too_large, written};

fn load(text: &str) -> Result<Profile, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Profile::load(&file)
}

fn edited(pointer: &str, value: Value) -> String {
    let mut json: Value = serde_json::from_str(&written(&annotated(), Format::Json)).unwrap();
    *json.pointer_mut(pointer).unwrap() = value;
    json.to_string()
}

#[test]
fn json_gives_back_the_profile() {
    for profile in [profile(), annotated(), Profile::of_memory(&too_large())] {
        assert_eq!(load(&written(&profile, Format::Json)).unwrap(), profile);
    }
}

#[test]
fn the_extension_chooses_the_format() {
    let (folder, profile) = (tempfile::tempdir().unwrap(), profile());
    for (name, format) in [
        ("p.HTML", Format::Page),
        ("p.json", Format::Json),
        ("p.trace.json", Format::Trace),
    ] {
        profile.save(folder.path().join(name)).unwrap();
        assert_eq!(
            fs::read_to_string(folder.path().join(name)).unwrap(),
            written(&profile, format)
        );
    }
    assert!(matches!(
        profile.save(folder.path().join("p.txt")),
        Err(Error::UnknownExtension(_))
    ));
    assert!(matches!(
        profile.save(folder.path().join("missing/p.html")),
        Err(Error::File(_))
    ));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}

#[test]
fn other_files_and_versions_are_refused() {
    for text in [
        "",
        "[]",
        "{}",
        &written(&profile(), Format::Page),
        &written(&profile(), Format::Trace),
    ] {
        assert!(matches!(load(text), Err(Error::NotAProfile(_))), "{text:.40}");
    }
    for version in [0, VERSION + 1] {
        let other = json!({ "format": "zellige-profile", "version": version, "ops": "of another shape" });
        assert!(matches!(load(&other.to_string()), Err(Error::Version { found, .. }) if found == version));
    }
    assert!(matches!(
        Profile::load(tempfile::tempdir().unwrap()),
        Err(Error::File(_))
    ));
}

#[test]
fn damage_is_refused() {
    let edits = [
        ("/version", json!(null)),
        ("/version", json!("1")),
        ("/ops", json!([])),
        ("/tiles", json!([])),
        ("/target/clock_ghz", json!(0)),
        ("/memory/fullest_tile", json!(8)),
        ("/memory/peak_step", json!(3)),
        ("/steps/0/op", json!(3)),
        ("/steps/0/cost/compute", json!(u64::MAX)),
        ("/ops/0/cost/sync", json!(-1)),
        ("/ops/0/cost/sync", json!(7)),
        ("/loops/0/steps/end", json!(4)),
        ("/loops/0/depth", json!(1u64 << 40)),
        ("/run/iterations", json!(0)),
        ("/system/chips", json!(0)),
        ("/system/chips", json!(3)),
        ("/system/stages/0/chip", json!(2)),
        ("/advice/language", json!("cobol")),
    ];
    for (pointer, value) in edits {
        assert!(
            matches!(load(&edited(pointer, value)), Err(Error::Damaged { .. })),
            "{pointer}"
        );
    }
    let whole = written(&profile(), Format::Json);
    for end in (1..whole.len()).step_by(97) {
        assert!(
            matches!(load(&whole[..end]), Err(Error::Damaged { .. })),
            "cut at {end}"
        );
    }
}

#[test]
fn names_are_no_markup_in_the_page() {
    let mut profile = annotated().titled(HOSTILE);
    profile.target.name = HOSTILE.into();
    let page = written(&profile, Format::Page);
    assert_eq!(
        ["<img", "<!--", "</script>"].map(|markup| page.matches(markup).count()),
        [0, 0, 2]
    );
}

#[test]
fn each_track_of_the_trace_covers_the_modelled_time_without_gaps() {
    let profile = profile();
    let trace: Value = serde_json::from_str(&written(&profile, Format::Trace)).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let nanoseconds = |microseconds: &Value| (microseconds.as_f64().unwrap() * 1e3).round();
    for track in ["Ops", "Steps", "Phases"] {
        let thread = &events.iter().find(|event| event["args"]["name"] == track).unwrap()["tid"];
        let end = events
            .iter()
            .filter(|event| event["ph"] == "X" && event["tid"] == *thread)
            .fold(0.0, |end, slice| {
                assert_eq!(nanoseconds(&slice["ts"]), end);
                end + nanoseconds(&slice["dur"])
            });
        assert_eq!(end, (profile.cycles().unwrap() as f64 / 1.33).round(), "{track}");
    }
    assert!(events.iter().any(|event| event["name"] == "loop × 20"));
}
