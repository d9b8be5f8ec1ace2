//! A new differentiable segment reduction with its own vertex: the Euclidean norm of each segment of a vector.

use zellige::machine::{Operation, Program, Route, Var};
use zellige::prelude::*;
use zellige::{CustomOp, Type, custom};

/// Takes f32 values and their i64 segments, of which there are this many.
struct SegmentNorm(usize);

impl CustomOp for SegmentNorm {
    fn name(&self) -> &'static str {
        "segment_norm"
    }

    fn output(&self, inputs: &[Type]) -> Result<Type, String> {
        let fits = matches!(inputs, [src, index] if src.dtype == DType::F32 && *index == Type::new(DType::I64, &[src.elements()]));
        fits.then(|| Type::new(DType::F32, &[self.0]))
            .ok_or(format!("{inputs:?} are not f32 values and an i64 index"))
    }

    fn native(&self, inputs: &[&Tensor]) -> Result<Tensor, String> {
        let (src, index) = (inputs[0].to_vec::<f64>(), inputs[1].to_vec::<i64>());
        let squares = |segment| {
            src.iter()
                .zip(&index)
                .filter(move |&(_, &key)| key == segment as i64)
                .map(|(x, _)| x * x)
        };
        Ok(Tensor::from_fn(&[self.0], |segment| {
            squares(segment).sum::<f64>().sqrt() as f32
        }))
    }

    /// Each tile owns some segments, receives every member, and skips those of other tiles.
    fn lower(&self, program: &mut Program, inputs: &[(Var, Type)], _: &Type) -> Var {
        let each = self.0.div_ceil(program.target().tiles).max(8);
        let tiles: Vec<usize> = (0..self.0.div_ceil(each)).collect();
        let everything = |var: Var| Route::spans(var, tiles.iter().map(|_| 0..var.elements()));
        let mut set = program.compute_set("norms", &tiles);
        let (src, index) = (
            set.read::<f32>(everything(inputs[0].0)),
            set.read::<i64>(everything(inputs[1].0)),
        );
        let (result, shards) = set.own(
            "norms",
            DType::F32,
            tiles.iter().map(|tile| each.min(self.0 - tile * each)),
        );
        let norms = set.write::<f32>(shards);
        set.run(move |tile| {
            let (norms, first) = (tile.write(norms), (tile.index() * each) as i64);
            norms.fill(0.0);
            for (x, key) in tile.read(src).iter().zip(tile.read(index)) {
                norms
                    .get_mut(key.wrapping_sub(first) as usize)
                    .into_iter()
                    .for_each(|sum| *sum += x * x);
            }
            norms.iter_mut().for_each(|sum| *sum = sum.sqrt());
            tile.meter.serial_instructions(5 * tile.read(src).len());
            tile.meter.charge(Operation::Sqrt, DType::F32, norms.len());
            Ok(())
        });
        result
    }

    fn gradient(&self, inputs: &[Value], norms: Value, upstream: Value, _: usize) -> Option<Value> {
        Some(inputs[0] * index_select(where_(norms.gt(0.0), upstream / norms, 0.0), 0, inputs[1]))
    }
}

#[cfg_attr(test, test)]
fn main() -> zellige::Result<()> {
    let model = inference_model(|[src, index]| custom(SegmentNorm(40), &[src.named("src"), index]));
    let outputs = model
        .with_options(Options::new().gradient_of("src"))
        .check([&Tensor::from([3f32, -2., 4.]), &Tensor::from([0i64, 39, 0])])?;
    assert_eq!(outputs.gradient("src")?.to_vec::<f32>(), [0.6, -1.0, 0.8]);
    println!(
        "{} matches its native twin, in {} cycles on {}",
        outputs[0], outputs.stats.cycles, outputs.stats.target
    );
    Ok(())
}
