//! `torch.distributed` as the transport between processes.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};
use zellige::{Transport, TransportError};

/// A `zellige._distributed.Processes`.
#[derive(Debug, FromPyObject)]
pub struct Processes {
    rank: usize,
    count: usize,
    all_to_all: Py<PyAny>,
}

impl Transport for Processes {
    fn rank(&self) -> usize {
        self.rank
    }

    fn processes(&self) -> usize {
        self.count
    }

    fn all_to_all(&self, messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, TransportError> {
        Python::attach(|py| {
            let messages: Vec<_> = messages.into_iter().map(|message| PyBytes::new(py, &message)).collect();
            let received: Vec<Bound<'_, PyByteArray>> = self.all_to_all.bind(py).call1((messages,))?.extract()?;
            Ok(received.iter().map(|message| message.to_vec()).collect())
        })
    }
}
