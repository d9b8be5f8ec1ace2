use serde_json::{Value, json};
use zellige_profile::{Format, Language, Outcome, Profile};

use crate::{annotated, outcome, profile, remedy, too_large, written};

/// The names of the remedies that are offered, and of those that are rejected.
fn sorted(before: Outcome, tried: &[(&str, Outcome)]) -> [Vec<String>; 2] {
    let tried = tried.iter().map(|&(name, after)| remedy(name, before, after));
    let advice = profile().with_advice(Language::Rust, tried).advice.unwrap();
    [
        advice.remedies.into_iter().map(|remedy| remedy.name).collect(),
        advice.rejected,
    ]
}

#[test]
fn a_model_that_fits_is_offered_what_is_faster_and_still_fits() {
    let tried = [
        ("a little", outcome(Some(900), 100)),
        ("slower", outcome(Some(1100), 10)),
        ("much", outcome(Some(200), 200)),
        ("hardly", outcome(Some(995), 100)),
        ("too large", outcome(Some(10), 400_000)),
        ("unknown", outcome(None, 10)),
    ];
    assert_eq!(
        sorted(outcome(Some(1000), 100), &tried),
        [&["much", "a little"][..], &["slower", "hardly", "too large", "unknown"]]
    );
}

#[test]
fn a_model_that_does_not_fit_is_offered_only_what_fits() {
    let tried = [
        ("unknown", outcome(None, 10)),
        ("slow", outcome(Some(900), 100)),
        ("nearly", outcome(Some(10), 300_001)),
        ("fast", outcome(Some(200), 300_000)),
        ("fast and small", outcome(Some(200), 100)),
    ];
    assert_eq!(
        sorted(outcome(None, 400_000), &tried),
        [&["fast and small", "fast", "slow", "unknown"][..], &["nearly"]]
    );
}

#[test]
fn the_text_gives_each_remedy_with_its_figures_and_its_line() {
    let text = annotated().to_string();
    for part in [
        "what to write in Python.",
        "1. constant: 5.0× as fast. 500,000 → 100,000 cycles. Fullest tile 196 KiB → 200 KiB.\n",
        "\n     apply(constant)\n2. ",
        ": 1.25× as fast.",
        "Tried, and no help: sort.",
        "- Recomputed 3 activations: costs 12,000 cycles.",
        ": saves 1 cycle.",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }

    let refused = Profile::of_memory(&too_large());
    let tried = [remedy("f16", refused.outcome(), outcome(Some(1234), 2048))];
    let text = refused.with_advice(Language::Command, tried).to_string();
    assert!(
        text.contains("1. f16: fits. 1,234 cycles. Fullest tile 196 KiB → 2.00 KiB."),
        "{text}"
    );
}

#[test]
fn no_help_is_not_the_same_as_nothing_tried() {
    for format in [Format::Page, Format::Json] {
        assert_ne!(
            written(&profile(), format),
            written(&profile().with_advice(Language::Rust, []), format)
        );
    }
    assert!(
        profile()
            .with_advice(Language::Rust, [])
            .to_string()
            .contains("No remedy that was tried helps.")
    );
    assert!(!profile().to_string().contains("remedy"));
}

#[test]
fn scripts_find_the_advice_in_the_json() {
    let json: Value = written(&annotated(), Format::Json).parse().unwrap();
    assert_eq!(json["advice"]["language"], "python");
    assert_eq!(
        json["advice"]["remedies"][0]["after"],
        json!({ "cycles": 100_000, "peak_tile_bytes": 204_800, "fits": true })
    );
    assert_eq!(
        json["fitting"][0],
        json!({ "name": "Recomputed 3 activations", "cycles": 12_000 })
    );
}
