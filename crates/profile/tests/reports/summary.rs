use zellige_machine::{Executable, Program, Report, RunOptions, Target};
use zellige_profile::{Error, Format, HostWork, Loop, Profile, Topic};

use crate::{placed, profile, too_large, written};

#[test]
fn findings_name_the_costliest_ops_the_worst_imbalance_and_the_fullest_tile() {
    let profile = profile();
    let findings = profile.findings();
    let named: Vec<_> = findings
        .iter()
        .map(|found| (found.topic, &profile.ops[found.op.unwrap()].name[..]))
        .collect();
    let costly = ["looped", "lopsided", "even"].map(|name| (Topic::CostlyOp, name));
    assert_eq!(
        named,
        [
            &costly[..],
            &[(Topic::WorstImbalance, "lopsided"), (Topic::FullestTile, "lopsided")]
        ]
        .concat()
    );
    assert!(findings[0].detail.contains(
        "200 supersteps on 1 tile, mainly computing. The op runs at 11% of the chip's limit for arithmetic."
    ));
    assert!(findings[3].fact.contains("4.0× the mean"), "{}", findings[3].fact);
    assert!(findings[4].fact.starts_with("The fullest is tile 2,"));
}

#[test]
fn host_transfer_is_a_finding_once_it_outlasts_the_chip() {
    let mut profile = profile();
    profile.run.as_mut().unwrap().host_bytes = 8_000_000_000;
    let last = profile.findings().pop().unwrap();
    assert_eq!((last.topic, last.fact.contains("1.00 s")), (Topic::HostTransfer, true));
}

#[test]
fn work_on_the_host_is_the_first_finding_and_names_its_largest_places() {
    let mut profile = profile();
    let place = |line: u64| HostWork {
        label: "pool".into(),
        source: format!("net.py:{line}"),
        values: 10 * line,
    };
    profile.host_work = (1..=4).map(place).collect();
    let first = &profile.findings()[0];
    assert_eq!(first.topic, Topic::HostWork);
    assert!(
        first
            .detail
            .starts_with("Python reads 40 values at net.py:4 in pool, and 30 values")
    );
    assert!(first.detail.contains("net.py:2 in pool, and more at 1 other place."));
    assert!(written(&profile, Format::Page).contains("Work on the host"));
}

#[test]
fn loops_are_folded() {
    let profile = profile();
    assert_eq!(
        profile.loops,
        [
            Loop {
                steps: 2..3,
                times: 20,
                depth: 0
            },
            Loop {
                steps: 2..3,
                times: 10,
                depth: 1
            }
        ]
    );
    assert_eq!(
        profile
            .steps
            .iter()
            .map(|step| step.cost.supersteps)
            .collect::<Vec<_>>(),
        [1, 1, 200]
    );
}

#[test]
fn a_program_that_does_not_fit_shows_what_its_refusal_says() {
    let (profile, refusal) = (Profile::of_memory(&too_large()), too_large().overflow().unwrap());
    let memory = &profile.memory;
    assert_eq!((profile.fits(), profile.cycles()), (false, None));
    assert_eq!(
        (memory.fullest_tile, memory.peak_tile_bytes),
        (refusal.tile, refusal.needed)
    );
    assert_eq!(
        (memory.peak_step, &memory.largest[0].name),
        (Some(refusal.step), &refusal.largest[0].0)
    );
    assert_eq!(profile.missing_bytes(), refusal.needed - 100_000);
    let verdict = format!(
        "Profile on mk2: does not fit, by 100,{:03} bytes.",
        refusal.needed - 200_000
    );
    assert!(profile.to_string().starts_with(&verdict), "{profile}");
}

#[test]
fn a_tile_that_is_nearly_full_is_not_called_full() {
    let peak = too_large().peak_tile_bytes();
    let page = written(
        &Profile::of_memory(&placed(Target::mk2().with_tile_bytes(peak + 8))),
        Format::Page,
    );
    assert!(page.contains("the fullest tile is at 99.9%") && page.contains("with 8 to spare"));
}

#[test]
fn measures_that_were_not_enough_have_no_cost_of_fitting() {
    let profile = Profile::of_memory(&too_large()).with_fitting(crate::annotated().fitting);
    for report in [profile.to_string(), written(&profile, Format::Page)] {
        assert!(report.contains("was not enough") && !report.contains("What fitting cost"));
    }
}

#[test]
fn every_report_names_its_target_and_says_what_is_modelled() {
    for (profile, name, is_what_if) in [
        (profile(), "mk2-indexed", true),
        (Profile::of_memory(&too_large()), "mk2", false),
    ] {
        for report in [
            profile.to_string(),
            written(&profile, Format::Page),
            written(&profile, Format::Trace),
        ] {
            assert!(report.contains(name) && report.contains("Cycles are modelled"));
            assert_eq!(report.contains("what-if machine"), is_what_if);
        }
    }
}

#[test]
fn a_run_that_recorded_no_tiles_has_the_same_steps() {
    let mut executable = Executable::new(placed(Target::mk2_indexed())).unwrap();
    let report = executable.run(&[], &[], RunOptions::default()).unwrap().report;
    let plain = Profile::of_run(executable.placed(), &report).unwrap();
    assert_eq!(plain.steps, profile().steps);
    assert!(plain.tiles.iter().all(|tile| tile.activity.is_none()));
}

#[test]
fn the_report_of_another_program_is_refused() {
    assert!(matches!(
        Profile::of_run(&too_large(), &Report::default()),
        Err(Error::ForeignReport)
    ));
}

#[test]
fn an_empty_program_takes_nothing() {
    let profile = Profile::of_run(&Program::new(Target::mk1()).place().unwrap(), &Report::default()).unwrap();
    assert_eq!(
        (
            profile.cycles(),
            profile.memory.peak_tile_bytes,
            profile.memory.peak_step
        ),
        (Some(0), 0, None)
    );
}
