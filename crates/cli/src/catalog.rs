//! The ops that `zellige op` runs: their inputs, settings and outputs.

use anyhow::{Result, bail, ensure};
use zellige::IntoOutputs;
use zellige::prelude::*;

use crate::report::table;
use crate::settings::Settings;

pub struct Entry {
    pub name: &'static str,
    pub required: &'static [&'static str],
    pub optional: &'static [&'static str],
    /// The inputs that hold coordinates.
    pub points: &'static [&'static str],
    /// `key` or `key=default`.
    pub settings: &'static [&'static str],
    pub outputs: &'static [&'static str],
    pub call: fn(&Given<'_>) -> Result<Vec<Value>>,
}

/// An op's arguments inside the model.
pub struct Given<'a> {
    /// The required inputs, in the entry's order.
    pub inputs: &'a [Value],
    pub settings: &'a Settings,
}

impl Given<'_> {
    fn dim(&self) -> Result<isize> {
        self.settings.require("dim")
    }

    fn to(&self) -> Result<Destination> {
        Ok(Destination {
            out: Value::find("out"),
            dim_size: self.settings.get("dim_size")?,
        })
    }

    fn reduction(&self) -> Result<Reduction> {
        use Reduction::{Max, Mean, Min, Mul, Sum};
        let choices = [
            ("sum", Sum),
            ("add", Sum),
            ("mean", Mean),
            ("min", Min),
            ("max", Max),
            ("mul", Mul),
        ];
        self.settings.choice("reduce", &choices)
    }

    fn scatter<R>(&self, op: fn(Value, Value, isize, Destination) -> R) -> Result<R> {
        Ok(op(self.inputs[0], self.inputs[1], self.dim()?, self.to()?))
    }

    fn normalize(&self, op: fn(Value, Value, isize, Option<usize>) -> Value) -> Result<Vec<Value>> {
        Ok(vec![op(
            self.inputs[0],
            self.inputs[1],
            self.dim()?,
            self.settings.get("dim_size")?,
        )])
    }

    fn by_opset(&self, op: fn(Value, i64, Option<isize>) -> Value) -> Result<Vec<Value>> {
        Ok(vec![op(
            self.inputs[0],
            self.settings.require("opset")?,
            self.settings.get("axis")?,
        )])
    }

    fn softmax(&self) -> Result<Vec<Value>> {
        let (src, dim, nodes) = (self.inputs[0], self.dim()?, self.settings.get("num_nodes")?);
        Ok(vec![match (Value::find("index"), Value::find("ptr")) {
            // As in PyG, `ptr` is preferred.
            (_, Some(ptr)) => softmax(src, Segments::Ptr(ptr), dim),
            (Some(index), None) => softmax(src, Segments::Index(index, nodes), dim),
            (None, None) => src.softmax(dim),
        }])
    }

    fn fps(&self) -> Result<Vec<Value>> {
        let amount = match (self.settings.list("ratio")?, self.settings.list("count")?) {
            (Some(ratios), None) => Fps::ratios(&ratios),
            (None, Some(counts)) => Fps::counts(&counts),
            _ => bail!("fps needs either --set ratio=VALUE or --set count=VALUE"),
        };
        ensure!(
            Value::find("ptr").and(Value::find("batch")).is_none(),
            "fps takes either ptr or batch, not both"
        );
        let batch = Value::find("batch").map_or(clouds("ptr"), Batch::Index);
        Ok(vec![fps(
            self.inputs[0],
            amount.batch(batch).random_start(self.settings.require("random_start")?),
        )])
    }
}

fn clouds(ptr: &str) -> Batch {
    Value::find(ptr).map_or(Batch::Single, Batch::Ptr)
}

const SCATTER: Entry = Entry {
    name: "scatter",
    required: &["src", "index"],
    optional: &["out"],
    points: &[],
    settings: &["dim=-1", "reduce=sum", "dim_size"],
    outputs: &["out"],
    call: |given| {
        Ok(vec![scatter(
            given.inputs[0],
            given.inputs[1],
            given.dim()?,
            given.to()?,
            given.reduction()?,
        )])
    },
};
const NAMED: Entry = Entry {
    settings: &["dim=-1", "dim_size"],
    ..SCATTER
};
const WITH_ARG: Entry = Entry {
    outputs: &["out", "arg"],
    ..NAMED
};
const WITHOUT_OUT: Entry = Entry { optional: &[], ..NAMED };
const PICK: Entry = Entry {
    settings: &["dim=0"],
    ..WITHOUT_OUT
};
const ONNX: Entry = Entry {
    required: &["src"],
    settings: &["opset", "axis"],
    ..WITHOUT_OUT
};
const SEARCH: Entry = Entry {
    required: &["x", "y"],
    optional: &["ptr_x", "ptr_y"],
    points: &["x", "y"],
    ..SCATTER
};

pub const OPS: &[Entry] = &[
    SCATTER,
    Entry {
        name: "scatter_add",
        call: |given| Ok(vec![given.scatter(scatter_add)?]),
        ..NAMED
    },
    Entry {
        name: "scatter_sum",
        call: |given| Ok(vec![given.scatter(scatter_sum)?]),
        ..NAMED
    },
    Entry {
        name: "scatter_mean",
        call: |given| Ok(vec![given.scatter(scatter_mean)?]),
        ..NAMED
    },
    Entry {
        name: "scatter_mul",
        call: |given| Ok(vec![given.scatter(scatter_mul)?]),
        ..NAMED
    },
    Entry {
        name: "scatter_max",
        call: |given| Ok(given.scatter(scatter_max)?.into_outputs()),
        ..WITH_ARG
    },
    Entry {
        name: "scatter_min",
        call: |given| Ok(given.scatter(scatter_min)?.into_outputs()),
        ..WITH_ARG
    },
    Entry {
        name: "scatter_logsumexp",
        call: |given| Ok(vec![given.scatter(scatter_logsumexp)?]),
        ..NAMED
    },
    Entry {
        name: "scatter_softmax",
        call: |given| given.normalize(scatter_softmax),
        ..WITHOUT_OUT
    },
    Entry {
        name: "scatter_log_softmax",
        call: |given| given.normalize(scatter_log_softmax),
        ..WITHOUT_OUT
    },
    Entry {
        name: "scatter_std",
        settings: &["dim=-1", "dim_size", "unbiased=true"],
        call: |given @ Given { inputs, settings }| {
            Ok(vec![scatter_std(
                inputs[0],
                inputs[1],
                given.dim()?,
                given.to()?.dim_size,
                settings.require("unbiased")?,
            )])
        },
        ..WITHOUT_OUT
    },
    Entry {
        name: "segment_coo",
        settings: &["reduce=sum", "dim_size"],
        call: |given| {
            Ok(vec![segment_coo(
                given.inputs[0],
                given.inputs[1],
                given.to()?,
                given.reduction()?,
            )])
        },
        ..SCATTER
    },
    Entry {
        name: "segment_csr",
        required: &["src", "ptr"],
        settings: &["reduce=sum"],
        call: |given| {
            Ok(vec![segment_csr(
                given.inputs[0],
                given.inputs[1],
                given.to()?.out,
                given.reduction()?,
            )])
        },
        ..SCATTER
    },
    Entry {
        name: "gather_coo",
        settings: &[],
        call: |given| Ok(vec![gather_coo(given.inputs[0], given.inputs[1])]),
        ..WITHOUT_OUT
    },
    Entry {
        name: "gather_csr",
        required: &["src", "ptr"],
        settings: &[],
        call: |given| Ok(vec![gather_csr(given.inputs[0], given.inputs[1])]),
        ..WITHOUT_OUT
    },
    Entry {
        name: "index_select",
        call: |given| Ok(vec![index_select(given.inputs[0], given.dim()?, given.inputs[1])]),
        ..PICK
    },
    Entry {
        name: "gather",
        call: |given| Ok(vec![gather(given.inputs[0], given.dim()?, given.inputs[1])]),
        ..PICK
    },
    Entry {
        name: "softmax",
        required: &["src"],
        optional: &["index", "ptr"],
        settings: &["dim=0", "num_nodes"],
        call: |given| given.softmax(),
        ..SCATTER
    },
    Entry {
        name: "log_softmax",
        settings: &["dim=-1"],
        call: |given| Ok(vec![given.inputs[0].log_softmax(given.dim()?)]),
        ..ONNX
    },
    Entry {
        name: "onnx_softmax",
        call: |given| given.by_opset(onnx_softmax),
        ..ONNX
    },
    Entry {
        name: "onnx_log_softmax",
        call: |given| given.by_opset(onnx_log_softmax),
        ..ONNX
    },
    Entry {
        name: "edge_softmax",
        required: &["logits", "edge_index"],
        settings: &["norm_by=dst", "num_nodes"],
        call: |Given { inputs, settings }| {
            let norm_by = settings.choice("norm_by", &[("dst", NormBy::Dst), ("src", NormBy::Src)])?;
            Ok(vec![edge_softmax(
                inputs[1],
                inputs[0],
                norm_by,
                settings.get("num_nodes")?,
            )])
        },
        ..WITHOUT_OUT
    },
    Entry {
        name: "fps",
        required: &["src"],
        optional: &["ptr", "batch"],
        points: &["src"],
        settings: &["ratio", "count", "random_start=false", "seed=0"],
        call: |given| given.fps(),
        ..SCATTER
    },
    Entry {
        name: "knn",
        settings: &["k"],
        call: |Given { inputs, settings }| {
            Ok(vec![knn(
                inputs[0],
                inputs[1],
                settings.require("k")?,
                clouds("ptr_x"),
                clouds("ptr_y"),
            )])
        },
        ..SEARCH
    },
    Entry {
        name: "radius",
        settings: &["r", "max_num_neighbors=32"],
        call: |Given { inputs, settings }| {
            let (r, most) = (settings.float("r")?, settings.require("max_num_neighbors")?);
            Ok(vec![radius(
                inputs[0],
                inputs[1],
                r,
                clouds("ptr_x"),
                clouds("ptr_y"),
                most,
            )])
        },
        ..SEARCH
    },
];

pub fn help() -> String {
    let row = |op: &Entry| {
        let optional = op.optional.iter().map(|name| format!(" [{name}]")).collect::<String>();
        [
            format!("  {}", op.name),
            op.required.join(" ") + &optional,
            op.settings.join(" "),
            op.outputs.join(" "),
        ]
    };
    let header = ["Ops:", "Inputs", "Settings", "Outputs"].map(String::from);
    table(
        &std::iter::once(header).chain(OPS.iter().map(row)).collect::<Vec<_>>(),
        4,
    ) + "\nAn input named grad_output, the gradient of out, adds grad_INPUT to the outputs for each float input.\n\
           Example: zellige op fps src=scan.ply --set ratio=0.25"
}
