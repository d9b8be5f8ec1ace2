//! Gives addresses to buffers so that those that are live together do not overlap.

use std::ops::RangeInclusive;

/// A buffer, and the steps from its first use to its last.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub bytes: usize,
    pub live: RangeInclusive<usize>,
}

/// The address of each buffer, and the end of the highest. The largest go first, each into the lowest gap.
pub fn allocate(requests: &[Request], alignment: usize) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.sort_by_key(|&request| std::cmp::Reverse(requests[request].bytes));
    let mut addresses = vec![0; requests.len()];
    // (start, end, first step, last step), by address.
    let mut placed: Vec<(usize, usize, usize, usize)> = Vec::with_capacity(requests.len());
    for request in order {
        let (bytes, (first, last)) = (
            requests[request].bytes.next_multiple_of(alignment),
            requests[request].live.clone().into_inner(),
        );
        let mut address = 0;
        for &(start, end, ..) in placed.iter().filter(|other| other.2 <= last && first <= other.3) {
            if address + bytes <= start {
                break;
            }
            address = address.max(end);
        }
        addresses[request] = address;
        placed.insert(
            placed.partition_point(|other| other.0 < address),
            (address, address + bytes, first, last),
        );
    }
    (addresses, placed.iter().map(|buffer| buffer.1).max().unwrap_or(0))
}
