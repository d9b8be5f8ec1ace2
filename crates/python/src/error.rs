//! zellige's errors as Python's exceptions.

use pyo3::exceptions::PyRuntimeError;
use pyo3::{create_exception, prelude::*};
use zellige::OpError;

create_exception!(zellige, Error, PyRuntimeError, "The base of every refusal.");
create_exception!(zellige, OutOfMemory, Error, "The model does not fit in tile memory.");
create_exception!(
    zellige,
    BadValue,
    Error,
    "The device met an element that an op does not allow."
);
create_exception!(
    zellige,
    Miss,
    BadValue,
    "Something that the capture assumed does not hold in this call."
);

pub fn raised(error: impl Into<zellige::Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        zellige::Error::Op {
            error:
                OpError::BadValue {
                    argument: zellige_aten::GUARD,
                    op,
                    ..
                },
            ..
        } => Miss::new_err(op),
        zellige::Error::Op {
            error: OpError::BadValue { .. },
            ..
        } => BadValue::new_err(message),
        zellige::Error::OutOfMemory(overflow) => Python::attach(|py| {
            let refusal = OutOfMemory::new_err(message);
            refusal
                .value(py)
                .setattr("needed_bytes", overflow.needed)
                .err()
                .unwrap_or(refusal)
        }),
        _ => Error::new_err(message),
    }
}
