//! The processes that `mpirun` started.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::Universe;
use mpi::traits::{Communicator, CommunicatorCollectives};
use mpi::{Count, Threading};

use super::{Transport, TransportError};
use crate::{Error, Result};

/// What a process sends in place of its messages' lengths when it ends.
const LEAVING: Count = -1;

/// A [`Transport`] over all the processes of an MPI job. A program that `mpirun` did not start is a job of one.
///
/// MPI ends when this is dropped. A process that still expects this one then gets an error, instead of waiting.
pub struct Mpi {
    universe: Universe,
    rank: usize,
    processes: usize,
    /// The first process that was seen to leave. The lock also keeps threads from using MPI at once.
    gone: Mutex<Option<usize>>,
}

impl Mpi {
    /// Starts MPI, which a process can do only once.
    pub fn initialize() -> Result<Self> {
        let (universe, _) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| Error::Transport("MPI has been started in this process before".into()))?;
        let world = universe.world();
        Ok(Self {
            rank: world.rank() as usize,
            processes: world.size() as usize,
            gone: Mutex::new(None),
            universe,
        })
    }

    fn swap_lengths(&self, sent: &[Count]) -> Vec<Count> {
        let mut received = vec![0; self.processes];
        self.universe.world().all_to_all_into(sent, &mut received[..]);
        received
    }
}

/// Where each message starts, and where the last ends.
fn starts(lengths: &[Count]) -> Result<Vec<Count>, TransportError> {
    let mut starts: Vec<Count> = vec![0];
    for (nth, &length) in lengths.iter().enumerate() {
        starts.push(
            starts[nth]
                .checked_add(length)
                .ok_or("MPI carries at most 2 GiB in one exchange")?,
        );
    }
    Ok(starts)
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn processes(&self) -> usize {
        self.processes
    }

    fn all_to_all(&self, messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, TransportError> {
        let mut gone = self.gone.lock().unwrap_or_else(PoisonError::into_inner);
        let lengths = messages.iter().map(|message| Count::try_from(message.len()));
        let sent_lengths = lengths.collect::<Result<Vec<_>, _>>()?;
        let sent_starts = starts(&sent_lengths)?;
        let mut lengths = Vec::new();
        if gone.is_none() {
            lengths = self.swap_lengths(&sent_lengths);
            *gone = lengths.iter().position(|&length| length == LEAVING);
        }
        if let Some(rank) = *gone {
            return Err(format!("process {rank} has left the job").into());
        }
        let starts = starts(&lengths)?;
        let sent = messages.concat();
        let mut received = vec![0u8; starts[self.processes] as usize];
        self.universe.world().all_to_all_varcount_into(
            &Partition::new(&sent[..], sent_lengths, &sent_starts[..self.processes]),
            &mut PartitionMut::new(&mut received[..], lengths, &starts[..self.processes]),
        );
        let message = |ends: &[Count]| received[ends[0] as usize..ends[1] as usize].to_vec();
        Ok(starts.windows(2).map(message).collect())
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if self.gone.get_mut().unwrap_or_else(PoisonError::into_inner).is_none() {
            self.swap_lengths(&vec![LEAVING; self.processes]);
        }
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} of {} in MPI", self.rank, self.processes)
    }
}
