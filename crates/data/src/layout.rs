//! Strided views of a flat array.

use std::ops::Range;

/// Where the elements of a view lie in a flat array, in the view's row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The address of the first element.
    pub offset: usize,
    /// The size and stride of each axis, outermost first.
    pub axes: Vec<(usize, isize)>,
}

/// Evenly spaced addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first address.
    pub start: usize,
    /// How many there are.
    pub len: usize,
    /// The distance from each to the next.
    pub stride: isize,
}

impl Run {
    /// The addresses, in order.
    pub fn addresses(self) -> impl Iterator<Item = usize> {
        (0..self.len).map(move |i| self.start.wrapping_add_signed(i as isize * self.stride))
    }
}

impl Layout {
    /// A whole row-major array.
    pub fn dense(shape: &[usize]) -> Self {
        let mut axes: Vec<_> = shape.iter().map(|&size| (size, 1)).collect();
        for axis in (1..axes.len()).rev() {
            axes[axis - 1].1 = axes[axis].1 * axes[axis].0 as isize;
        }
        Self { offset: 0, axes }
    }

    /// The number of elements in the view.
    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// Whether the view has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The view with its axes in another order.
    pub fn permuted(&self, order: &[usize]) -> Self {
        Self {
            offset: self.offset,
            axes: order.iter().map(|&axis| self.axes[axis]).collect(),
        }
    }

    /// The view with axes of size 1 repeated to fill `shape`.
    pub fn expanded(&self, shape: &[usize]) -> Self {
        let stretch = |(&(size, stride), &to): (&(usize, isize), &usize)| (to, if size == to { stride } else { 0 });
        Self {
            offset: self.offset,
            axes: self.axes.iter().zip(shape).map(stretch).collect(),
        }
    }

    /// The view of `len` positions along `axis`, from `start` in steps of `step`.
    pub fn sliced(&self, axis: usize, start: usize, step: isize, len: usize) -> Self {
        let mut sliced = self.clone();
        let stride = self.axes[axis].1;
        sliced.offset = self.offset.wrapping_add_signed(start as isize * stride);
        sliced.axes[axis] = (len, stride * step);
        sliced
    }

    /// The same addresses in the same order, with as few axes as possible.
    pub fn simplified(&self) -> Self {
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for &(size, stride) in self.axes.iter().filter(|axis| axis.0 != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => axes.push((size, stride)),
            }
        }
        Self {
            offset: self.offset,
            axes,
        }
    }

    /// The same addresses in the same order under another shape, if strides can describe that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        if self.is_empty() {
            return Some(Self::dense(shape));
        }
        let mut left = self.simplified().axes;
        let mut axes = vec![(1, 0); shape.len()];
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let (whole, stride) = left.pop().filter(|(whole, _)| whole % size == 0)?;
            axes[axis] = (size, stride);
            if whole > size {
                left.push((whole / size, stride * size as isize));
            }
        }
        Some(Self {
            offset: self.offset,
            axes,
        })
    }

    /// Whether the view is one unbroken stretch of the array.
    pub fn is_contiguous(&self) -> bool {
        self.is_empty() || matches!(self.simplified().axes[..], [] | [(_, 1)])
    }

    /// The smallest stretch of the array that holds the view, which starts below zero if the view is invalid.
    pub fn extent(&self) -> Range<i128> {
        let reaches = self
            .axes
            .iter()
            .map(|&(size, stride)| (size as i128 - 1) * stride as i128);
        let (below, above): (Vec<_>, Vec<_>) = reaches.partition(|&reach| reach < 0);
        let offset = self.offset as i128;
        if self.is_empty() {
            0..0
        } else {
            offset + below.iter().sum::<i128>()..offset + above.iter().sum::<i128>() + 1
        }
    }

    /// The address of the element at a row-major position.
    #[inline]
    pub fn address(&self, mut position: usize) -> usize {
        let Some((&(_, outermost), inner)) = self.axes.split_first() else {
            return self.offset;
        };
        let mut address = self.offset;
        for &(size, stride) in inner.iter().rev() {
            address = address.wrapping_add_signed((position % size) as isize * stride);
            position /= size;
        }
        address.wrapping_add_signed(position as isize * outermost)
    }

    /// The addresses of a stretch of row-major positions, as runs along the innermost axis.
    #[inline]
    pub fn runs(&self, mut positions: Range<usize>) -> impl Iterator<Item = Run> {
        let (size, stride) = self.axes.last().copied().unwrap_or((1, 1));
        let mut skipped = if positions.start < size || size == 0 {
            positions.start
        } else {
            positions.start % size
        };
        std::iter::from_fn(move || {
            (!positions.is_empty()).then(|| {
                let len = positions.len().min(size - std::mem::take(&mut skipped));
                positions.start += len;
                Run {
                    start: self.address(positions.start - len),
                    len,
                    stride,
                }
            })
        })
    }

    /// Every address, in row-major order.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.runs(0..self.len()).flat_map(Run::addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_compose() {
        let view = Layout::dense(&[2, 3]).permuted(&[1, 0]).sliced(0, 2, -2, 2);
        assert_eq!(view.addresses().collect::<Vec<_>>(), [2, 5, 0, 3]);
        assert_eq!(view.extent(), 0..6);
        assert_eq!(view.reshaped(&[4]), None);
        assert_eq!(
            view.reshaped(&[2, 1, 2]).unwrap().addresses().collect::<Vec<_>>(),
            [2, 5, 0, 3]
        );
        assert!(Layout::dense(&[4, 3]).sliced(0, 1, 1, 2).is_contiguous());
    }
}
