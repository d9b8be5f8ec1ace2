//! The recorder, as a capture in Python drives it.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyList, PyString};
use zellige::graph::{Block, Origin, Trace, attributed};
use zellige::{DType, Parameter, Traced, Value};
use zellige_aten::{self as aten, Argument, Arithmetic, Recording, Relation, ScalarType};
use zellige_data::Source;

use crate::error::{Error, raised};
use crate::executable::Graph;
use crate::settings::Settings;
use crate::torch::{Seen, owned, tensor_type};
use crate::update::{Step, Weight};

/// A tensor of a capture.
#[pyclass(frozen, eq, hash, from_py_object, module = "zellige._native")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot(aten::Slot);

/// An integer that depends on data.
#[pyclass(frozen, module = "zellige._native")]
pub struct Size(aten::Size);

#[pymethods]
impl Size {
    /// Whether it grows with each count that it depends on.
    #[getter]
    fn grows(&self) -> bool {
        self.0.grows()
    }
}

fn size_from(length: &Bound<'_, PyAny>) -> PyResult<aten::Size> {
    match length.cast::<Size>() {
        Ok(size) => Ok(size.get().0.clone()),
        Err(_) => Ok(length.extract::<i64>()?.into()),
    }
}

fn length_from(py: Python<'_>, size: aten::Size) -> PyResult<Bound<'_, PyAny>> {
    match size.as_constant() {
        Some(constant) => Ok(constant.into_pyobject(py)?.into_any()),
        None => Ok(Bound::new(py, Size(size))?.into_any()),
    }
}

fn argument(value: &Bound<'_, PyAny>) -> PyResult<Argument<aten::Slot>> {
    Ok(if let Ok(slot) = value.cast::<Slot>() {
        Argument::Tensor(slot.get().0)
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Argument::Bool(flag.is_true())
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Argument::Float(number.value())
    } else if let Ok(text) = value.cast::<PyString>() {
        Argument::Text(text.to_string())
    } else if let Ok(items) = value.cast::<PyList>() {
        Argument::List(items.iter().map(|item| argument(&item)).collect::<PyResult<_>>()?)
    } else {
        Argument::Int(size_from(value)?)
    })
}

fn relation(symbol: &str) -> Relation {
    if symbol == "==" {
        Relation::Equal
    } else {
        Relation::Less
    }
}

fn finished() -> PyErr {
    Error::new_err("a size that depends on data was used after the call that it belongs to")
}

/// Takes the ops of one capture.
#[pyclass(module = "zellige._native")]
pub struct Recorder {
    /// The lock only makes the type `Sync`: Python's borrow of the object already keeps other threads out.
    inner: Mutex<aten::Recorder>,
    origin: Origin,
    settings: Py<Settings>,
    /// The first is the random seed.
    parameters: Vec<Parameter>,
    results: Vec<ScalarType>,
}

impl Recorder {
    fn inner(&mut self) -> &mut aten::Recorder {
        self.inner.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn step<R>(&mut self, step: impl FnOnce(&mut Recording) -> R) -> PyResult<R> {
        let origin = self.origin.clone();
        self.inner().step(origin, step).ok_or_else(finished)?.map_err(raised)
    }

    fn take_trace(&mut self) -> PyResult<Trace> {
        let origin = self.origin.clone();
        self.inner().finish(origin).ok_or_else(finished)?.map_err(raised)
    }

    fn graph(&mut self, traced: Traced) -> Graph {
        Graph {
            traced,
            parameters: std::mem::take(&mut self.parameters),
            results: std::mem::take(&mut self.results),
        }
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(settings: Py<Settings>) -> Self {
        let options = &settings.get().options;
        let seed = options.new_seed();
        Self {
            inner: Mutex::new(aten::Recorder::new(Trace::begin(options.tracing(false, &seed)))),
            origin: Origin::new("input", "", Source::caller()),
            settings,
            parameters: vec![seed],
            results: Vec::new(),
        }
    }

    /// Puts what is recorded from now on down to this op, module path and line, in a block with this name and chip.
    fn locate(
        &mut self,
        op: &str,
        label: String,
        file: &str,
        line: u32,
        backward: bool,
        block: Option<(String, usize)>,
    ) {
        let block = block.map(|(name, chip)| Block {
            name: name.into(),
            chip,
        });
        self.origin = Origin {
            backward,
            block,
            ..Origin::new(
                op,
                label,
                Source {
                    file: file.into(),
                    line,
                },
            )
        };
    }

    fn input(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Slot> {
        let ty = tensor_type(tensor)?;
        self.step(|recording| recording.input(&ty)).map(Slot)
    }

    /// Adds a tensor that stays on the device, and returns its position among the parameters.
    fn parameter(&mut self, name: String, tensor: Bound<'_, PyAny>) -> PyResult<usize> {
        self.parameters.push(Parameter::new(name, Seen::new(tensor)?.lend()?));
        Ok(self.parameters.len() - 1)
    }

    fn state(&mut self, position: usize, tensor: &Bound<'_, PyAny>) -> PyResult<Slot> {
        let dtype = tensor_type(tensor)?.dtype;
        let parameter = self.parameters[position].clone();
        self.step(|recording| recording.state(parameter, dtype)).map(Slot)
    }

    fn constant(&mut self, tensor: Bound<'_, PyAny>) -> PyResult<Slot> {
        let dtype = tensor_type(&tensor)?.dtype;
        let elements = owned(Seen::new(tensor)?.lend()?)?;
        self.step(|recording| recording.constant(elements, dtype)).map(Slot)
    }

    fn call(
        &mut self,
        op: &str,
        arguments: Vec<(String, Bound<'_, PyAny>)>,
        results: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<Slot>> {
        let arguments = arguments.into_iter().map(|(name, value)| Ok((name, argument(&value)?)));
        let arguments = arguments.collect::<PyResult<_>>()?;
        let results = results.iter().map(tensor_type).collect::<PyResult<Vec<_>>>()?;
        let slots = self.step(|recording| recording.call(op, &arguments, &results))?;
        Ok(slots.into_iter().map(Slot).collect())
    }

    fn copy(&mut self, target: Slot, source: Slot) -> PyResult<()> {
        self.step(|recording| recording.copy(target.0, source.0))
    }

    fn shape<'py>(&mut self, py: Python<'py>, slot: Slot) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.step(|recording| recording.shape(slot.0))?
            .into_iter()
            .map(|size| length_from(py, size))
            .collect()
    }

    fn exact(&mut self, slot: Slot) -> PyResult<Slot> {
        self.step(|recording| recording.exact(slot.0)).map(Slot)
    }

    fn assume(&mut self, slot: Slot, elements: Bound<'_, PyAny>) -> PyResult<()> {
        let elements = owned(Seen::new(elements)?.lend()?)?;
        self.step(|recording| recording.assume(slot.0, elements))
    }

    fn require(&mut self, slot: Slot) -> PyResult<()> {
        self.step(|recording| recording.require(slot.0))
    }

    fn owner(&mut self, slot: Slot) -> Slot {
        Slot(self.inner().owner(slot.0))
    }

    fn hint(&mut self, size: &Bound<'_, PyAny>) -> PyResult<i64> {
        Ok(self.inner().hint(&size_from(size)?))
    }

    fn combine<'py>(
        &mut self,
        symbol: &str,
        a: &Bound<'py, PyAny>,
        b: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let function = match symbol {
            "+" => Arithmetic::Add,
            "-" => Arithmetic::Sub,
            "*" => Arithmetic::Mul,
            "//" => Arithmetic::FloorDiv,
            "min" => Arithmetic::Min,
            "max" => Arithmetic::Max,
            other => return Err(Error::new_err(format!("sizes have no {other}"))),
        };
        let [left, right] = [size_from(a)?, size_from(b)?];
        length_from(
            a.py(),
            self.step(|recording| recording.combine(function, &left, &right))?,
        )
    }

    fn settled(&mut self, symbol: &str, a: &Bound<'_, PyAny>, b: &Bound<'_, PyAny>) -> PyResult<Option<bool>> {
        Ok(self.inner().settled(relation(symbol), &size_from(a)?, &size_from(b)?))
    }

    fn decide(&mut self, symbol: &str, a: &Bound<'_, PyAny>, b: &Bound<'_, PyAny>) -> PyResult<bool> {
        let [a, b] = [size_from(a)?, size_from(b)?];
        self.step(|recording| recording.decide(relation(symbol), &a, &b))
    }

    /// Makes a tensor the next result, and returns the axes whose sizes are the results after it.
    fn result(&mut self, slot: Slot) -> PyResult<Vec<usize>> {
        let (dtype, bounded) = self.step(|recording| (recording.dtype(slot.0), recording.result(slot.0)))?;
        self.results.push(dtype);
        self.results.extend(bounded.iter().map(|_| ScalarType::Int64));
        Ok(bounded)
    }

    /// What the backward pass starts from: the loss scale, as an f32 scalar.
    fn loss_scale(&mut self) -> PyResult<Slot> {
        let step = self.settings.get().step.clone();
        self.step(|recording| recording.adopt(step.scaled(zellige::ops::ones(DType::F32, &[]))))
            .map(Slot)
    }

    fn finish(&mut self) -> PyResult<Graph> {
        let graph = self.take_trace()?.finish();
        Ok(self.graph(graph.into()))
    }

    /// Ends the capture with an optimiser's step.
    fn finish_step(
        &mut self,
        gradients: Vec<Slot>,
        weights: Vec<Weight>,
        max_grad_norm: Option<usize>,
    ) -> PyResult<Graph> {
        let values: Vec<Value> =
            self.step(|recording| gradients.iter().map(|slot| recording.value(slot.0)).collect())?;
        let weights = weights
            .into_iter()
            .map(|weight| Ok((weight.rule()?, weight)))
            .collect::<PyResult<_>>()?;
        let trace = self.take_trace()?;
        let step = Step {
            parameters: &self.parameters,
            weights,
            max_grad_norm,
        };
        let update = |gradients: &[Value]| attributed(self.origin.clone(), || step.apply(gradients));
        let traced = self
            .settings
            .get()
            .step
            .finish(trace, &values, update)
            .map_err(raised)?;
        Ok(self.graph(traced))
    }
}
