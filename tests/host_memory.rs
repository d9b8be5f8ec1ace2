//! The host memory that a system takes. The kernel counts it for a whole process, so this test has its own.
#![cfg(target_os = "linux")]

use zellige::machine::Placed;
use zellige::prelude::*;
use zellige::{Executor, Type};

const WIDTH: usize = 64;
const TILES: usize = 32;

fn status_bytes(key: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// The most resident bytes that some work adds.
fn peak_growth(work: impl FnOnce()) -> usize {
    const RESET_PEAK: &str = "5";
    std::fs::write("/proc/self/clear_refs", RESET_PEAK).unwrap();
    let before = status_bytes("VmRSS");
    work();
    status_bytes("VmHWM").saturating_sub(before)
}

fn trainer(options: Options) -> Model<'static> {
    let weights = Weights::seeded(0);
    let layers = ["a", "b", "c"].map(|name| nn::Linear::new(&weights, name, WIDTH, WIDTH));
    let loss = move |[x]: [Value; 1]| layers.iter().fold(x, |x, layer| layer.forward(x).tanh()).mean(..);
    training_model(loss, Optimizer::sgd(&weights, 0.1)).with_options(options.target(Target::bow().with_tiles(TILES)))
}

fn live_bytes(placed: &Placed) -> usize {
    placed.memory().steps.iter().map(|step| step.chip_bytes).max().unwrap()
}

#[test]
fn planning_holds_no_tile_memory_and_running_little_more_than_is_live() {
    let mut live = 0;
    let planning = peak_growth(|| {
        let x = Type::new(DType::F32, &[600_000, WIDTH]);
        let placed = trainer(Options::new().chips(64)).inspect(&[(x, None)]).unwrap();
        assert_eq!(placed.overflow(), None);
        live = live_bytes(&placed);
    });
    assert!(planning < live / 10, "{planning} bytes to plan {live}");

    let x = Tensor::uniform(&[40_000, WIDTH], -1.0, 1.0, 0);
    for (chips, replicas) in [(4, 1), (1, 4)] {
        for executor in [Executor::Fast, Executor::Checked] {
            let mut model = trainer(Options::new().chips(chips).replicas(replicas).executor(executor));
            let running = peak_growth(|| drop(model.call([&x]).unwrap()));
            let live = replicas * live_bytes(model.placed().unwrap());
            println!("{chips} chips, {replicas} replicas, {executor:?}: {running} bytes to run {live}");
            assert!(running <= live * 3 / 2 + x.ty().bytes());
        }
    }
}
