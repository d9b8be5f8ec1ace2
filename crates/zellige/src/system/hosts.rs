//! The processes of a job.
//!
//! A call is a fixed series of rounds, in each of which every process sends to every other. A process that fails sends
//! its cause in place of its next round. So all leave the call in the same round, and none has changed a weight.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{Error, Result};

/// Why a [`Transport`] could not deliver.
pub type TransportError = Box<dyn std::error::Error + Send + Sync>;

/// Carries bytes between the processes of a job. It does no arithmetic, so it has no say in any result.
pub trait Transport: Debug + Send + Sync {
    /// This process's position, from 0.
    fn rank(&self) -> usize;

    /// How many processes there are.
    fn processes(&self) -> usize;

    /// Sends `messages[p]` to process `p`, and returns what each process sent to this one. It must fail, or end the
    /// job, if a process has gone.
    fn all_to_all(&self, messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, TransportError>;
}

/// The last byte of a message.
const DATA: u8 = 0;
const FAILURE: u8 = 1;

/// The default is this process alone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hosts(Option<Arc<dyn Transport>>);

impl Hosts {
    pub fn over(transport: Arc<dyn Transport>) -> Self {
        Self(Some(transport))
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |transport| transport.rank())
    }

    pub fn processes(&self) -> usize {
        self.0.as_ref().map_or(1, |transport| transport.processes())
    }

    /// One round, with a message for each process.
    pub fn all_to_all(&self, mut messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let Some(transport) = &self.0 else {
            return Ok(messages);
        };
        messages.iter_mut().for_each(|message| message.push(DATA));
        let mut received = transport.all_to_all(messages).map_err(Error::Transport)?;
        if received.len() != self.processes() {
            return Err(out_of_step());
        }
        for (rank, message) in received.iter_mut().enumerate() {
            if message.pop() != Some(DATA) {
                let cause = String::from_utf8_lossy(message).into_owned();
                return Err(Error::Process { rank, cause });
            }
        }
        Ok(received)
    }

    /// One round, with the same message for all.
    pub fn all_gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.all_to_all(vec![message; self.processes()])
    }

    /// Tells the others of an error that they cannot know of, and hands it back.
    pub fn announce(&self, error: Error) -> Error {
        if let Some(transport) = &self.0
            && !matches!(error, Error::Process { .. } | Error::Transport(_))
        {
            let message = [error.to_string().as_bytes(), &[FAILURE]].concat();
            if let Err(undelivered) = transport.all_to_all(vec![message; self.processes()]) {
                tracing::warn!("the other processes could not be told of an error: {undelivered}");
            }
        }
        error
    }

    /// The last round of a call, after which either all processes have succeeded or none has.
    pub fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        let done = outcome.map_err(|error| self.announce(error))?;
        if self.0.is_some() {
            self.all_gather(Vec::new())?;
        }
        Ok(done)
    }
}

pub(super) fn out_of_step() -> Error {
    Error::Transport("the processes are not making the same calls with the same model and options".into())
}
