//! Which tile holds which elements of a variable.

use std::ops::Range;
use std::sync::Arc;

/// Cuts a variable's elements, in order, into shards that each lie on one tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    tiles: Arc<[usize]>,
    /// Where each shard starts, and where the last one ends.
    bounds: Arc<[usize]>,
    /// The size of every shard but the last, if they are equal.
    even: Option<usize>,
}

impl Mapping {
    /// Shards from their tiles and sizes.
    pub fn new(shards: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let (tiles, sizes): (Vec<usize>, Vec<usize>) = shards.into_iter().unzip();
        let mut bounds = vec![0usize];
        sizes
            .iter()
            .for_each(|&size| bounds.push(bounds[bounds.len() - 1].saturating_add(size)));
        let even = sizes.split_last().and_then(|(&last, rest)| {
            (sizes[0] > 0 && last <= sizes[0] && rest.iter().all(|&size| size == sizes[0])).then_some(sizes[0])
        });
        Self {
            tiles: tiles.into(),
            bounds: bounds.into(),
            even,
        }
    }

    /// `len` elements in order over at most `tiles` tiles, as evenly as whole multiples of `grain` allow.
    pub fn even(len: usize, grain: usize, tiles: usize) -> Self {
        let size = len.div_ceil(tiles.max(1)).max(1).next_multiple_of(grain.max(1));
        Self::new((0..len).step_by(size).map(|start| size.min(len - start)).enumerate())
    }

    /// The same shards on these tiles, of which there must be one for each.
    pub fn on(self, tiles: Arc<[usize]>) -> Self {
        if tiles.len() == self.tiles.len() {
            Self { tiles, ..self }
        } else {
            Self::new([])
        }
    }

    /// The size of every shard but the last, if they are equal and the last is no larger.
    pub fn shard_size(&self) -> Option<usize> {
        self.even
    }

    /// The tile of each shard, to be shared.
    pub fn shared_tiles(&self) -> Arc<[usize]> {
        self.tiles.clone()
    }

    /// Whether a span lies within one shard on this tile. An empty one is on every tile.
    #[inline]
    pub(crate) fn holds(&self, tile: usize, span: Range<usize>) -> bool {
        span.is_empty() || {
            let shard = self.shard_of(span.start);
            self.tiles[shard] == tile && span.end <= self.bounds[shard + 1]
        }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.bounds[self.tiles.len()]
    }

    /// The tile of each shard.
    pub fn tiles(&self) -> &[usize] {
        &self.tiles
    }

    /// The elements of one shard.
    pub fn shard(&self, shard: usize) -> Range<usize> {
        self.bounds[shard]..self.bounds[shard + 1]
    }

    /// The elements of each shard.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        (0..self.tiles.len()).map(|shard| self.shard(shard))
    }

    /// The shard that holds an element.
    #[inline]
    pub(crate) fn shard_of(&self, element: usize) -> usize {
        match self.even {
            Some(size) => (element as u32 / size as u32) as usize,
            None => self.bounds.partition_point(|&bound| bound <= element) - 1,
        }
    }

    /// The parts of a range that lie in each shard.
    #[inline]
    pub(crate) fn split(&self, mut range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        std::iter::from_fn(move || {
            (!range.is_empty()).then(|| {
                let shard = self.shard_of(range.start);
                let part = range.start..range.end.min(self.bounds[shard + 1]);
                range.start = part.end;
                (shard, part)
            })
        })
    }
}
