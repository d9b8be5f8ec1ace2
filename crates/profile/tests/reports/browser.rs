//! The page, used as a person uses it.

use serde_json::json;
use zellige_machine::{Program, Report, Target};
use zellige_profile::Profile;

use crate::chromium::Browser;
use crate::{HOSTILE, profile, too_large};

const CONTROL_KEY: u8 = 2;
/// The lane of steps, below the axis, two lanes of loops and the ops.
const STEP_LANE: f64 = 4.5 / 7.0;

fn op_names(page: &mut Browser) -> Vec<String> {
    page.texts("tr.op b")
        .iter()
        .map(|title| title.split(' ').next().unwrap().into())
        .collect()
}

#[test]
#[ignore = "needs chromium"]
fn the_charts_switch_zoom_and_pan() {
    let mut page = Browser::showing(&profile());
    assert!(page.text("#fit .verdict").starts_with("Yes"));
    assert!(page.text("#time").contains("in 202 supersteps"));

    let memory = page.picture("#heatmap");
    assert!(page.text("#heatmap output").contains("KiB on tile 2"));
    page.click("#heatmap [name=busy]");
    assert!(page.text("#heatmap output").contains("cycles on tile 0"));
    assert!(page.picture("#heatmap") != memory);
    page.click("#heatmap [name=traffic]");
    assert_eq!(page.text("#heatmap [aria-pressed=true]"), "Traffic");
    assert!(page.hover("#heatmap canvas", [0.02, 0.02]).starts_with("Tile 0\n"));
    assert!(page.hover("#tile-memory canvas", [0.99, 0.5]).starts_with("Tile 7\n"));

    let (whole, near_the_start) = (page.picture("#timeline"), [0.1, STEP_LANE]);
    assert!(page.hover("#timeline canvas", near_the_start).starts_with("Step 1"));
    page.click("#timeline [name=in]");
    assert!(
        page.hover("#timeline canvas", near_the_start)
            .contains("200 supersteps")
    );
    page.drag("#timeline canvas", near_the_start, [0.9, STEP_LANE]);
    assert!(page.text("#timeline output").ends_with("from 0.00 ns"));
    assert!(page.picture("#timeline") != whole);
    page.click("#timeline [name=all]");
    assert!(page.picture("#timeline") == whole);
    let wheel = json!({ "type": "mouseWheel", "deltaX": 0, "deltaY": -400, "modifiers": CONTROL_KEY });
    page.mouse("#timeline canvas", near_the_start, wheel);
    assert_ne!(page.text("#timeline output"), "the whole run");

    assert!(page.text("#largest").starts_with("Step 1, the peak"));
    page.drag("#liveness canvas", [0.9, 0.5], [0.9, 0.5]);
    assert!(page.text("#largest").starts_with("Step 2: last"));

    let pictures = ["light", "dark"].map(|scheme| {
        page.send(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
        page.picture("#liveness")
    });
    assert!(pictures[0] != pictures[1]);
    page.assert_quiet();
}

#[test]
#[ignore = "needs chromium"]
fn ops_sort_filter_and_select_and_their_names_stay_text() {
    let mut page = Browser::showing(&profile().titled(HOSTILE));
    assert_eq!(op_names(&mut page), ["looped", "lopsided", "even"]);
    page.click("#ops [name=Cycles]");
    assert_eq!(op_names(&mut page), ["even", "lopsided", "looped"]);
    page.click("#ops [name=Imbalance]");
    assert_eq!(op_names(&mut page)[0], "lopsided");

    let unselected = page.picture("#timeline");
    page.click("tr.op");
    assert_eq!(page.texts("tr.step td:first-child"), [format!("step 1: {HOSTILE}")]);
    assert!(page.picture("#timeline") != unselected);
    page.drag("#timeline canvas", [0.9, STEP_LANE], [0.9, STEP_LANE]);
    assert_eq!(page.text("tr[aria-expanded=true] b"), "looped in last");

    page.click("#ops input");
    page.send("Input.insertText", json!({ "text": "ONERROR" }));
    assert_eq!(op_names(&mut page), ["lopsided"]);
    page.click("#findings [data-op='0']");
    assert_eq!(page.text("tr[aria-expanded=true] b"), "even in first");

    assert!(page.hover("#timeline canvas", [0.1, STEP_LANE]).contains(HOSTILE));
    for place in ["h1", "#findings", "#largest", "tr.op b", "tr.op small"] {
        assert!(page.text(place).contains(HOSTILE), "{place}");
    }
    assert_eq!(
        page.evaluate("[document.images.length, 'hacked' in window]"),
        json!([0, false])
    );
    page.assert_quiet();
}

#[test]
#[ignore = "needs chromium"]
fn a_program_that_does_not_fit_shows_its_memory() {
    let mut page = Browser::showing(&Profile::of_memory(&too_large()));
    assert!(page.text("#fit .verdict").starts_with("No"));
    assert!(page.text("#fit").contains("1 tile over the limit"));
    assert_eq!(page.texts("#heatmap button, #timeline"), ["Memory"]);
    assert_eq!(page.texts("#largest .buffer b"), ["195 KiB"]);
    assert_eq!(op_names(&mut page)[0], "lopsided");
    page.assert_quiet();
}

#[test]
#[ignore = "needs chromium"]
fn an_empty_program_has_a_page() {
    let placed = Program::new(Target::mk1()).place().unwrap();
    let mut page = Browser::showing(&Profile::of_run(&placed, &Report::default()).unwrap());
    assert!(page.text("#heatmap output").starts_with("0 B"));
    page.assert_quiet();
}
