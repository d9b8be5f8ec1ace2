//! `zellige op`

use anyhow::Result;
use zellige::files::Expect;
use zellige::{DType, Model, OpError, Tensor, Value, fail};

use crate::catalog::{Entry, Given, OPS};
use crate::inputs::Inputs;
use crate::job::{Call, GRAD_OUTPUT, Job};
use crate::names::{assignment, unknown};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Op {
    /// One of the ops below
    name: String,
    /// Give one of the op's settings a value
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = assignment)]
    settings: Vec<(String, String)>,
    #[command(flatten)]
    job: Job,
}

impl Op {
    pub fn run(self) -> Result<String> {
        let entry = OPS.iter().find(|op| op.name == self.name);
        let entry = entry.ok_or_else(|| unknown("op", &self.name, OPS.iter().map(|op| op.name)))?;
        let settings = Settings::new(entry.settings, &self.settings)?;
        let options = self
            .job
            .common
            .options()?
            .random_seed(settings.get("seed")?.unwrap_or(0));
        self.job.check_destinations(&[])?;

        let arrays = self.read_inputs(entry)?;
        let required = entry.required.iter().map(|&name| Ok((name, arrays.require(name)?)));
        let optional = entry
            .optional
            .iter()
            .filter_map(|&name| Some(Ok((name, arrays.get(name)?))));
        let inputs: Vec<(&str, &Tensor)> = required.chain(optional).collect::<Result<_>>()?;
        let call = Call {
            inputs,
            last_is_out: arrays.get("out").is_some(),
            upstream: arrays.get(GRAD_OUTPUT),
        };

        let model = Model::variadic(|values| {
            let inputs: Vec<Value> = values
                .iter()
                .zip(&call.inputs)
                .map(|(value, (name, _))| value.named(name))
                .collect();
            (entry.call)(&Given {
                inputs: &inputs,
                settings: &settings,
            })
            .unwrap_or_else(|error| {
                fail(OpError::BadArgument {
                    op: entry.name.into(),
                    reason: format!("{error:#}"),
                })
            })
        });
        self.job.run(entry.name, model, options, &call, entry.outputs)
    }

    fn read_inputs(&self, entry: &Entry) -> Result<Inputs> {
        let known = [entry.required, entry.optional, &[GRAD_OUTPUT]].concat();
        let read = |coordinates: DType| {
            let expect = |input: &str| match entry.points.contains(&input) {
                true => Expect::Points(coordinates),
                false => self.expect(input),
            };
            Inputs::read(&self.job.sources, &known, expect)?.only(&known)
        };
        let arrays = read(DType::F32)?;
        let clouds = || entry.points.iter().filter_map(|name| arrays.get(name));
        let has = |dtype| clouds().any(|cloud| cloud.dtype() == dtype);
        // Clouds from two files must have one type. Reading again keeps text from passing through f32.
        if self.job.sources.len() > 1 && has(DType::F64) && has(DType::F32) {
            let mut arrays = read(DType::F64)?;
            arrays.widen(entry.points);
            return Ok(arrays);
        }
        Ok(arrays)
    }

    /// Text has no type, and a table of whole numbers must give the same mean as one with decimal points.
    fn expect(&self, input: &str) -> Expect {
        match input {
            "edge_index" => Expect::Edges,
            "ptr" | "ptr_x" | "ptr_y" | "batch" => Expect::Integers,
            "index" if self.name == "gather" => Expect::Elements(DType::I64),
            "index" => Expect::Integers,
            _ => Expect::Elements(DType::F32),
        }
    }
}
