//! The page, used as a person uses it: narrow and wide, light and dark.

use serde_json::json;
use zellige_machine::{Program, Report, Target};
use zellige_profile::Profile;

use crate::chromium::{Browser, LOOKS, Look, Place, document_in_every_look, in_every_look};
use crate::{HOSTILE, annotated, many_ops, placed, profile, run, too_large, with_first_step_skipped};

const CONTROL_KEY: u8 = 2;
const TIMELINE: &str = "#timeline canvas";
const TILE_MAP: &str = "#heatmap canvas";

/// A place on the timeline of [`profile`], whose lanes are the axis, two of loops, ops, steps, phases and tiles.
fn in_lane(lane: u8, across: f64) -> Place {
    [across, (f64::from(lane) + 0.5) / 7.0]
}

fn op_names(page: &mut Browser) -> Vec<String> {
    let titles = page.texts("tr.row b");
    titles
        .iter()
        .map(|title| title.split(' ').next().unwrap().into())
        .collect()
}

#[track_caller]
fn assert_shows(page: &mut Browser, selector: &str, part: &str) {
    let text = page.text(selector);
    assert!(text.contains(part), "{selector} shows {text:?}, without {part:?}");
}

#[test]
#[ignore = "needs chromium"]
fn the_summary_gives_the_answers_and_leads_to_the_ops() {
    in_every_look(&annotated(), |page| {
        assert_shows(page, "#fit .verdict", "Yes");
        assert_shows(page, "#fitting", "Recomputed 3 activations: costs 12,000 cycles.");
        assert_shows(page, "#time", "500,000 cycles in 202 supersteps");
        assert_shows(page, "#advice li:first-child .gain", "5.0× as fast");
        assert_shows(page, "#advice li:first-child pre", "apply(constant)");
        assert_shows(page, "#advice li:first-child", "500,000 → 100,000 cycles");
        assert_shows(page, "#leaders [value=looped]", "90%");
        if page.evaluate("innerWidth") == 1400 {
            assert!(
                ["#fit", "#time", "#advice", "#leaders"]
                    .iter()
                    .all(|answer| page.is_in_view(answer))
            );
        }
        page.click("#leaders [value=first]");
        assert_eq!(op_names(page), ["even"]);
        assert!(page.is_in_view("tr.row"));
    });
}

#[test]
#[ignore = "needs chromium"]
fn show_op_stops_at_the_chart_that_it_changes() {
    in_every_look(&profile(), |page| {
        let before = page.picture("#timeline");
        page.click("#findings [data-op='0']");
        assert!(page.is_in_view(TIMELINE) && page.is_in_view("#timeline .readout"));
        assert_shows(page, "#timeline .readout", "even in first");
        assert_shows(page, "#timeline .readout", "79% of the chip's limit for arithmetic");
        assert_shows(page, "#timeline output", "from 0.00 ns");
        assert!(page.picture("#timeline") != before);

        page.click("#findings [data-memory]");
        assert!(page.is_in_view("#liveness canvas"));
        assert_shows(page, "#liveness .readout", "Step 1, the peak");
    });
}

#[test]
#[ignore = "needs chromium"]
fn a_program_that_does_not_fit_is_told_by_how_much_against_one_tile() {
    let peak = too_large().peak_tile_bytes();
    let profile =
        Profile::of_memory(&placed(Target::mk2().with_tile_bytes(peak - 8))).with_fitting(annotated().fitting);
    in_every_look(&profile, |page| {
        assert_eq!(page.text("#fit .verdict"), "No by 8 bytes on tile 2");
        assert_shows(page, "#fit", "of their 1.53 MiB, with 1 tile over the limit");
        // Live data alone is below the limit here. Each chart must count all that the tile needs.
        for chart in ["#heatmap", "#tile-memory", "#liveness"] {
            assert_shows(page, &format!("{chart} .readout"), "bytes, 8 over a tile's limit");
        }
        assert_eq!(page.texts("#heatmap button, #timeline"), ["Memory"]);
        assert_eq!(page.texts("#largest b"), ["195 KiB"]);
        assert_eq!(op_names(page)[0], "lopsided");
        assert_eq!(page.text("#fit h3"), "What was tried, and was not enough");
    });
}

#[test]
#[ignore = "needs chromium"]
fn a_nearly_full_tile_has_its_spare_bytes_and_a_wrapping_module_is_opened() {
    let peak = too_large().peak_tile_bytes();
    let mut profile = run(placed(Target::mk2().with_tile_bytes(peak + 8)));
    for (op, label) in profile.ops.iter_mut().zip(["", "gnn/first", "gnn/last"]) {
        op.label = label.into();
    }
    in_every_look(&profile, |page| {
        assert_eq!(page.text("#fit .verdict"), "Yes the fullest tile is at 99.9%");
        assert_shows(page, "#fit", "with 8 to spare");
        for part in ["gnn/first", "gnn/last", "no module"] {
            assert_shows(page, "#leaders [data-grouping=module]", part);
        }
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_charts_follow_the_mouse() {
    in_every_look(&profile(), |page| {
        let memory = page.picture("#heatmap");
        assert_shows(page, "#heatmap output", "KiB on tile 2");
        page.click("#heatmap [name=busy]");
        assert_shows(page, "#heatmap output", "cycles on tile 0");
        assert!(page.picture("#heatmap") != memory);
        assert!(page.hover(TILE_MAP, [0.02, 0.02]).starts_with("Tile 0\n"));
        assert!(page.hover("#tile-memory canvas", [0.99, 0.5]).starts_with("Tile 7\n"));

        let whole = page.picture("#timeline");
        page.click("#timeline [name=in]");
        page.drag(TIMELINE, in_lane(4, 0.25), in_lane(4, 0.95));
        assert_shows(page, "#timeline output", "from 0.00 ns");
        page.click("#timeline [name=all]");
        assert!(page.picture("#timeline") == whole);
        let wheel = json!({ "type": "mouseWheel", "deltaX": 0, "deltaY": -400, "modifiers": CONTROL_KEY });
        page.mouse(TIMELINE, in_lane(4, 0.5), wheel);
        assert_shows(page, "#timeline output", " from ");
        page.drag(TIMELINE, in_lane(4, 0.9), in_lane(4, 0.9));
        assert_eq!(page.text("tr.chosen b"), "looped in last");
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_charts_follow_the_keyboard() {
    in_every_look(&profile(), |page| {
        page.tab_to(TIMELINE);
        for (keys, heading) in [
            ("ArrowRight", "even in first"),
            ("ArrowDown ArrowRight", "Step 1: "),
            ("End", "Step 2: last"),
            ("ArrowUp ArrowUp", "loop × 10"),
            ("Escape", "Nothing is selected."),
        ] {
            page.press(keys);
            assert_shows(page, "#timeline .readout b", heading);
        }
        page.press("End + + Home");
        assert_shows(page, "#timeline output", "from 0.00 ns");
        page.press("- -");
        assert_eq!(page.text("#timeline output"), "the whole run");

        page.tab_to("tr.row");
        page.press("Enter");
        assert_eq!(page.texts("tr.step b"), ["step 2: last"]);

        page.tab_to(TILE_MAP);
        page.press("ArrowRight");
        assert_eq!(
            page.texts("#heatmap .readout b, #tile-memory .readout b"),
            ["Tile 3"; 2]
        );
        page.press("Home ArrowDown");
        assert_ne!(page.text("#heatmap .readout b"), "Tile 0");
        page.press("ArrowUp ArrowLeft");
        assert_eq!(page.text("#heatmap .readout b"), "Tile 0");

        page.tab_to("#liveness canvas");
        page.press("ArrowRight");
        assert_shows(page, "#liveness .readout", "Step 2: last");
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_charts_follow_touch() {
    in_every_look(&profile(), |page| {
        page.tap(TILE_MAP, [0.05, 0.05]);
        assert_eq!(page.text("#heatmap .readout b"), "Tile 0");
        page.tap("#liveness canvas", [0.9, 0.5]);
        assert_shows(page, "#liveness .readout", "Step 2: last");
        page.tap(TIMELINE, in_lane(4, 0.9));
        assert_shows(page, "#timeline .readout", "Step 2: last");
        assert_shows(page, "#timeline .readout", " 1 tile, ");

        let spread = [[0.5, 0.4], [0.6, 0.7]].map(|finger| finger.map(|across| in_lane(4, across)));
        page.touch(TIMELINE, &spread);
        assert_shows(page, "#timeline output", " from ");
        let zoomed = page.text("#timeline output");
        page.touch(TIMELINE, &[[in_lane(4, 0.3), in_lane(4, 0.6)]]);
        assert_ne!(page.text("#timeline output"), zoomed);
    });
}

#[test]
#[ignore = "needs chromium"]
fn a_loop_shows_the_cost_of_one_trip() {
    let profile = profile();
    // A launch, the start of a vertex, and 2,000 instructions.
    assert_eq!(profile.steps[2].cost.cycles(), 200 * 2320);
    in_every_look(&profile, |page| {
        assert!(
            page.hover(TIMELINE, in_lane(1, 0.9))
                .starts_with("loop × 20: 23,200 cycles a trip")
        );
        let inner = page.hover(TIMELINE, in_lane(2, 0.9));
        assert!(inner.starts_with("loop × 10: 2,320 cycles a trip") && inner.contains("200 trips in all"));
    });
}

#[test]
#[ignore = "needs chromium"]
fn nothing_is_cut_off_at_any_width() {
    let mut profile = annotated().titled("long".repeat(60));
    profile.ops[2].label = "long".repeat(60);
    profile.ops[2].cost.compute = 123_456_789_012;
    let cut_off = "[...document.querySelectorAll('body, section, td, pre')]
        .filter((part) => part.scrollWidth > part.clientWidth || part.getBoundingClientRect().right > innerWidth)
        .map((part) => part.id || part.tagName)";
    in_every_look(&profile, |page| {
        page.click("tr.row");
        assert_eq!(page.evaluate(cut_off), json!([]));
        let seen = "[...document.querySelector('tr.row').cells].filter((cell) => cell.clientWidth > 0).length";
        assert_eq!(page.evaluate(seen), 9);
        for width in [500, 640, 760, 860, 1000] {
            page.look(Look { width, ..LOOKS[0] });
            assert_eq!(page.evaluate(cut_off), json!([]), "at {width}");
        }
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_table_sorts_filters_and_groups() {
    in_every_look(&profile(), |page| {
        assert_eq!(op_names(page), ["looped", "lopsided", "even"]);
        page.click("#ops [name=direction]");
        assert_eq!(op_names(page), ["even", "lopsided", "looped"]);
        page.evaluate(
            "Object.assign(document.querySelector('select'), { value: 'Imbalance' })
                .dispatchEvent(new Event('change'))",
        );
        assert_eq!(op_names(page)[0], "lopsided");
        if page.evaluate("innerWidth") == 1400 {
            page.click("#ops [name='Of limit']");
            assert_eq!(op_names(page)[0], "even");
            assert_eq!(page.text("th[aria-sort=descending]"), "Of limit");
        }

        page.type_into("#ops input", "plan ONERROR");
        assert_eq!(op_names(page), ["lopsided"]);
        assert_eq!(page.text("#ops output"), "1 of 1 op found among 3");

        page.click("#ops [name=kind]");
        assert_eq!(page.texts("tr.row td:first-child > *"), ["lopsided", "1 op"]);
        page.click("tr.row");
        assert_eq!(page.texts("tr.row").len(), 1);
        page.click("#ops [name=scope]");
        assert_eq!(page.texts("tr.row").len(), 3);
        assert_eq!(page.evaluate("document.activeElement.type"), "search");
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_filter_knows_steps_and_dotted_paths_and_more_rows_keep_the_keyboard() {
    let mut profile = many_ops(20);
    profile.steps[3].name = "merge keys".into();
    in_every_look(&profile, |page| {
        page.click("#ops [name=more]");
        assert_eq!(page.evaluate("document.activeElement.sectionRowIndex"), 15);
        page.type_into("#ops input", "block0.layer3 merge");
        assert_eq!(page.texts("tr.row b"), ["matmul in model/block0/layer3"]);
        assert_shows(page, "tr.row", "100% is “merge keys”");
        page.click("#ops [name=work]");
        assert_eq!(page.texts("tr.row b"), ["merge keys"]);
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_roofline_ranks_ops_by_their_use_of_the_chip_and_leads_to_them() {
    in_every_look(&profile(), |page| {
        let height = |op: usize| format!("+document.querySelector('circle[data-index=\"{op}\"]').getAttribute('cy')");
        assert_eq!(page.evaluate(&format!("{} < {}", height(0), height(2))), true);
        page.click("#roofline [data-index='0']");
        assert_shows(page, "#timeline .readout", "even in first");
    });
}

#[test]
#[ignore = "needs chromium"]
fn choosing_a_row_moves_a_zoomed_timeline() {
    in_every_look(&profile(), |page| {
        page.click("#timeline [name=in]");
        assert!(!page.text("#timeline output").contains("from 0.00 ns"));
        page.click("tr.row:last-child");
        assert_shows(page, "#timeline output", "from 0.00 ns");
    });
}

#[test]
#[ignore = "needs chromium"]
fn show_op_is_seen_in_a_notebook_that_is_scrolled() {
    let cell = profile().notebook_html();
    let notebook = format!("<!doctype html><meta charset=utf-8>{cell}<p style='height: 3000px'></p>");
    document_in_every_look(&notebook, |page| {
        let top_in_frame = page.within_frame(0, |frame| {
            frame.outside(|notebook| notebook.evaluate("scrollTo(0, 400)"));
            frame.evaluate("document.querySelector('#findings button').click()");
            frame.evaluate("document.querySelector('#timeline').getBoundingClientRect().top")
        });
        let top_of_frame = page.evaluate("document.querySelector('iframe').getBoundingClientRect().top");
        assert!(top_of_frame.as_f64().unwrap() + top_in_frame.as_f64().unwrap() > -1.0);
    });
}

#[test]
#[ignore = "needs chromium"]
fn names_stay_text() {
    in_every_look(&annotated().titled(HOSTILE), |page| {
        page.click("tr.row:nth-child(2)");
        let summary = ["h1", "#fitting", "#advice pre", "#stages", "#findings"];
        for place in summary
            .into_iter()
            .chain(["#timeline .readout", "#largest", "tr.row b", "tr.step b"])
        {
            assert_shows(page, place, HOSTILE);
        }
        assert!(page.hover("#liveness canvas", [0.55, 0.5]).contains(HOSTILE));
        assert_eq!(
            page.evaluate("[document.images.length, 'hacked' in window]"),
            json!([0, false])
        );
    });
}

#[test]
#[ignore = "needs chromium"]
fn several_chips_show_their_tiles_and_bubbles() {
    in_every_look(&annotated(), |page| {
        assert_shows(page, "header", "2 chips × 2 replicas: 4 tiles of 624 KiB on each chip");
        assert_eq!(page.texts("#chips li b"), ["Chip 0", "Chip 1"]);
        assert_shows(page, "#time", "Shares and the timeline are of all steps in turn");
        assert_shows(page, "#stages li:first-child", "idle for 300,000 (75%)");
        assert_shows(
            page,
            "#time",
            "Combining the replicas takes 100,000 cycles, 20% of the run.",
        );
        assert!(page.hover(TILE_MAP, [0.55, 0.15]).starts_with("Tile 0 of chip 1\n"));
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_page_and_its_charts_follow_the_colour_scheme() {
    in_every_look(&profile(), |page| {
        let [light, dark] = ["light", "dark"].map(|scheme| {
            page.look(Look { scheme, ..LOOKS[0] });
            [
                page.evaluate("getComputedStyle(document.body).color"),
                page.picture("#timeline"),
            ]
        });
        assert!(light[0] != dark[0] && light[1] != dark[1]);
    });
}

#[test]
#[ignore = "needs chromium"]
fn two_profiles_share_a_notebook_and_nothing_else() {
    let cells = [profile().titled(HOSTILE), annotated()]
        .map(|profile| profile.notebook_html())
        .concat();
    let notebook = format!(
        "<!doctype html><meta charset=utf-8><style>h1, tr {{ display: none }}</style><h2 id=ops>Notes</h2>{cells}"
    );
    document_in_every_look(&notebook, |page| {
        assert_eq!(
            page.evaluate("[...document.body.children].map((part) => part.tagName).join()"),
            "H2,IFRAME,IFRAME"
        );
        assert_eq!(
            page.evaluate("getComputedStyle(document.querySelector('h2')).fontSize"),
            "24px"
        );
        assert_eq!(
            page.evaluate("document.querySelector('iframe').contentDocument"),
            json!(null)
        );
        let scrolled = page.within_frame(0, |first| {
            assert_eq!(first.text("h1"), HOSTILE);
            first.click("#findings [data-op='0']");
            first.is_in_view(TIMELINE) && first.text("tr.chosen b") == "even in first"
        });
        assert!(scrolled);
        page.within_frame(1, |second| {
            assert!(second.texts("tr.chosen").is_empty());
            second.click("tr.row");
            assert_eq!(second.texts("tr.step b"), ["step 2: last"]);
        });
    });
}

/// Counts work and not time, so that a slow machine passes and a slow page does not.
#[test]
#[ignore = "needs chromium"]
fn ten_thousand_ops_make_few_elements_and_few_strokes() {
    let count_strokes = "{
        const { prototype } = CanvasRenderingContext2D;
        const { fillRect } = prototype;
        window.strokes = 0;
        prototype.fillRect = function (...box) { window.strokes++; fillRect.apply(this, box); };
    }";
    in_every_look(&many_ops(10_000), |page| {
        assert_eq!(page.text("#ops output"), "15 of 10,000 ops");
        assert!(page.evaluate("document.querySelectorAll('*').length").as_u64().unwrap() < 1000);
        page.evaluate(count_strokes);
        page.click("#timeline [name=all]");
        let strokes = page.evaluate("strokes / innerWidth").as_f64().unwrap();
        assert!(
            strokes > 1.0 && strokes < 5.0,
            "{strokes} strokes for each pixel across"
        );
        page.click("#ops [name=more]");
        assert_eq!(page.texts("tr.row").len(), 115);
        page.type_into("#ops input", "layer1234");
        assert_eq!(page.texts("tr.row b"), ["gather in model/block12/layer1234"]);
    });
}

#[test]
#[ignore = "needs chromium"]
fn a_step_that_never_ran_is_left_off() {
    in_every_look(&with_first_step_skipped(), |page| {
        assert!(!page.text("main").contains("first"));
        page.tab_to(TIMELINE);
        page.press("Home");
        assert_shows(page, "#timeline .readout b", "lopsided");
    });
}

#[test]
#[ignore = "needs chromium"]
fn an_empty_program_has_a_page() {
    let placed = Program::new(Target::mk1()).place().unwrap();
    in_every_look(&Profile::of_run(&placed, &Report::default()).unwrap(), |page| {
        assert_shows(page, "#heatmap output", "0 B");
        page.tab_to(TIMELINE);
        page.press("ArrowRight ArrowDown End +");
    });
}
