//! The harness, and the aids to debugging.

use zellige::machine::{self, Fault, Program, Route, Var};
use zellige::prelude::*;
use zellige::{CustomOp, Error, Type, custom};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    DropsARow,
    Panics,
    Races,
    ForgetsToMap,
    ForgetsToWrite,
}

/// The sum of a vector, on tile 3.
struct Total(Mistake);

impl CustomOp for Total {
    fn name(&self) -> &'static str {
        "total"
    }

    fn output(&self, _: &[Type]) -> Result<Type, String> {
        Ok(Type::new(DType::F32, &[1]))
    }

    fn native(&self, inputs: &[&Tensor]) -> Result<Tensor, String> {
        Ok(floats(&[inputs[0].to_vec::<f64>().iter().sum()]))
    }

    fn lower(&self, program: &mut Program, inputs: &[(Var, Type)], _: &Type) -> Var {
        let (mistake, src, total) = (self.0, inputs[0].0, program.variable("sum", DType::F32, 1));
        if mistake != Mistake::ForgetsToMap {
            program.map(total, machine::Mapping::new([(3, 1)]));
        }
        let tiles: &[usize] = if mistake == Mistake::Races { &[2, 3] } else { &[3] };
        let mut set = program.compute_set("add up", tiles);
        let rows = set.read::<f32>(Route::spans(src, tiles.iter().map(|_| 0..src.elements())));
        let out = set.write::<f32>(Route::spans(total, tiles.iter().map(|_| 0..1)));
        set.run(move |tile| {
            assert!(mistake != Mistake::Panics, "a bug");
            let sum = tile
                .read(rows)
                .iter()
                .skip(usize::from(mistake == Mistake::DropsARow))
                .map(|&x| f64::from(x))
                .sum::<f64>();
            if mistake != Mistake::ForgetsToWrite {
                tile.write(out)[0] = sum as f32;
            }
            Ok(())
        });
        total
    }
}

fn total(mistake: Mistake) -> Model<'static> {
    inference_model(move |[x]| custom(Total(mistake), &[x.abs()]).named("pooled") * 2.0)
}

#[test]
fn the_harness_names_the_first_op_that_differs() {
    let x = floats(&[1., -2., 3.]);
    assert_close(&total(Mistake::None).check([&x]).unwrap()[0], &[12.]);
    let Err(Error::Mismatch(mismatch)) = total(Mistake::DropsARow).check([&x]) else {
        panic!("it should differ")
    };
    assert_eq!((mismatch.worst.device, mismatch.worst.native), (5.0, 6.0));
    assert_mentions(
        mismatch,
        &["the first op that differs is total in pooled at tests/debugging.rs"],
    );
}

#[test]
fn the_tolerance_of_a_long_sum_is_far_below_one_row() {
    let rows = 20_000;
    let inputs = [Tensor::uniform(&[rows], 0.5, 1.5, 1), index(&vec![0; rows])];
    let worst = checked(&Options::new(), |[src, by]| scatter_sum(src, by, 0, None), &inputs[..])
        .worst
        .unwrap();
    assert!(worst.tolerance < 0.5, "{worst}");
    assert!(matches!(
        total(Mistake::DropsARow).check([&inputs[0]]),
        Err(Error::Mismatch(_))
    ));
}

#[test]
fn mistakes_in_a_vertex_name_it_its_tile_and_its_step() {
    let mistakes = [
        (Mistake::Panics, "panicked: a bug"),
        (Mistake::Races, "race"),
        (Mistake::ForgetsToMap, "not mapped"),
    ];
    for (mistake, complaint) in mistakes {
        let error = total(mistake).call([&floats(&[1., 2.])]).unwrap_err();
        assert_mentions(error, &[complaint, "\"add up\"", "on tile ", "in step 1"]);
    }
    let error = total(Mistake::ForgetsToWrite).call([&floats(&[1., 2.])]).unwrap_err();
    assert_mentions(
        error,
        &[
            "element 0 of sum is read, but was never written",
            "\"elementwise\" on tile 3 in step 2",
        ],
    );
}

#[test]
fn a_named_intermediate_can_be_fetched() {
    let forward = |[x]: [Value; 1]| (x + 1.0).named("shifted").square();
    assert_close(
        checked(&Options::new().fetch("shifted"), forward, [&floats(&[2.])])
            .named("shifted")
            .unwrap(),
        &[3.],
    );
    let misspelt = inference_model(forward)
        .with_options(Options::new().fetch("shfted"))
        .call([&floats(&[2.])]);
    assert_mentions(misspelt.unwrap_err(), &["no tensor is named \"shfted\""]);
}

#[test]
fn a_paused_run_shows_a_tiles_memory() {
    let options = Options::new().passes(zellige::Passes {
        in_place: false,
        ..Default::default()
    });
    let (mut model, x) = (total(Mistake::None).with_options(options), floats(&[1., -2.]));
    assert_eq!(
        model.pause([&x], 1).unwrap().read(0, "abs f32[2]"),
        Some(vec![Some(1.), Some(2.)])
    );
    assert_eq!(model.pause([&x], 1).unwrap().read(3, "sum"), None);
    assert_eq!(model.pause([&x], 2).unwrap().read(3, "sum"), Some(vec![Some(3.)]));
}

#[test]
fn the_trap_stops_at_the_first_nan_with_the_op_the_tile_and_the_line() {
    let (forward, line) = (|[x]: [Value; 1]| (x - 2.0).sqrt().exp().sum(..), line!());
    let mut model = inference_model(forward).with_options(Options::new().trap_non_finite(true));
    assert_close(&model.call([&floats(&[2., 2.])]).unwrap()[0], &[2.]);
    let Err(Error::Machine(machine::Error::Fault { site, fault })) = model.call([&floats(&[3., 1.])]) else {
        panic!("it should trap")
    };
    assert_eq!(
        (&site.op.name[..], site.tile, site.op.source.as_ref().unwrap().line),
        ("sqrt", 0, line)
    );
    assert!(matches!(fault, Fault::NotFinite { position: 1, value, .. } if value.is_nan()));
}
