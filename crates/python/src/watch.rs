//! Sees whether the Python objects that a capture could have read are still as they were.
//!
//! This runs on every call, over every attribute of every module, so it mostly compares addresses.

use std::collections::HashMap;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::torch::Torch;

/// A value in a container.
struct Entry {
    value: Py<PyAny>,
    /// The position among the program's tensors, if another tensor may take this one's place.
    replaces: Option<usize>,
}

enum Container {
    Dict(Py<PyDict>, Vec<(Py<PyAny>, Entry)>),
    List(Py<PyList>, Vec<Entry>),
    /// One key of a dict, such as a global.
    Key(Py<PyDict>, Py<PyAny>, Entry),
    /// A variable of a closure.
    Cell(Py<PyAny>, Entry),
    /// A function that says whether some other object is unchanged.
    Test(Py<PyAny>),
}

pub struct Watch(Vec<Container>);

impl Watch {
    /// Remembers what each container holds now. `replaceable` has the position of some tensors, by their address.
    pub fn new(containers: &[Bound<'_, PyAny>], replaceable: &HashMap<usize, usize>) -> PyResult<Self> {
        let entry = |value: Bound<'_, PyAny>| Entry {
            replaces: replaceable.get(&(value.as_ptr() as usize)).copied(),
            value: value.unbind(),
        };
        let remember = |container: &Bound<'_, PyAny>| {
            Ok(if let Ok(dict) = container.cast::<PyDict>() {
                let entries = dict.iter().map(|(key, value)| (key.unbind(), entry(value)));
                Container::Dict(dict.clone().unbind(), entries.collect())
            } else if let Ok(list) = container.cast::<PyList>() {
                Container::List(list.clone().unbind(), list.iter().map(entry).collect())
            } else if let Ok(pair) = container.cast::<PyTuple>() {
                let (dict, key): (Bound<'_, PyDict>, Bound<'_, PyAny>) = pair.extract()?;
                let value = dict.as_any().get_item(&key)?;
                Container::Key(dict.unbind(), key.unbind(), entry(value))
            } else if container.is_callable() {
                Container::Test(container.clone().unbind())
            } else {
                Container::Cell(container.clone().unbind(), entry(container.getattr("cell_contents")?))
            })
        };
        containers.iter().map(remember).collect::<PyResult<_>>().map(Self)
    }

    /// Whether nothing has changed but replaceable tensors, which are then put in `tensors`.
    pub fn holds<'py>(&self, py: Python<'py>, tensors: &mut [Bound<'py, PyAny>]) -> PyResult<bool> {
        let tensor_class = Torch::get(py)?.tensor.bind(py);
        let mut agrees = |entry: &Entry, value: Bound<'py, PyAny>| match entry.replaces {
            _ if value.is(&entry.value) => true,
            Some(position) => {
                let is_tensor = value.get_type().is(tensor_class);
                tensors[position] = value;
                is_tensor
            }
            None => is_equal(entry.value.bind(py), &value),
        };
        for container in &self.0 {
            let holds = match container {
                Container::Dict(dict, entries) => {
                    let dict = dict.bind(py);
                    let same = |((key, entry), (own_key, value)): (&(Py<PyAny>, Entry), (Bound<'py, PyAny>, _))| {
                        (own_key.is(key) || is_equal(key.bind(py), &own_key)) && agrees(entry, value)
                    };
                    dict.len() == entries.len() && (entries.is_empty() || entries.iter().zip(dict.iter()).all(same))
                }
                Container::List(list, entries) => {
                    let list = list.bind(py);
                    list.len() == entries.len()
                        && entries
                            .iter()
                            .zip(list.iter())
                            .all(|(entry, value)| agrees(entry, value))
                }
                Container::Key(dict, key, entry) => {
                    dict.bind(py).get_item(key)?.is_some_and(|value| agrees(entry, value))
                }
                Container::Cell(cell, entry) => cell
                    .bind(py)
                    .getattr(intern!(py, "cell_contents"))
                    .is_ok_and(|value| agrees(entry, value)),
                Container::Test(test) => test.bind(py).call0()?.is_truthy()?,
            };
            if !holds {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether two objects are the same number or string.
fn is_equal(old: &Bound<'_, PyAny>, new: &Bound<'_, PyAny>) -> bool {
    let is_plain = old.is_exact_instance_of::<PyFloat>()
        || old.is_exact_instance_of::<PyInt>()
        || old.is_exact_instance_of::<PyString>();
    is_plain && old.get_type().is(new.get_type()) && old.eq(new).unwrap_or(false)
}
