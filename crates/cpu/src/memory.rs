//! Buffers, and views of them that the tasks of one job share.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use esker_device::{Error, Result};
use esker_os::HugeBuffer;

/// Zeroed, aligned values that take RAM only once they are touched.
pub struct Buffer<T> {
    bytes: HugeBuffer,
    len: usize,
    values: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> Result<Buffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let refused = |cause| {
            let mib = bytes.div_ceil(1 << 20);
            Error::Memory(format!("cannot take {mib} MiB of RAM ({cause}); free some, or lower --context"))
        };
        Ok(Buffer { bytes: HugeBuffer::new(bytes).map_err(refused)?, len, values: PhantomData })
    }

    /// The first `rows` rows of `width` values.
    pub fn grid(&mut self, rows: usize, width: usize) -> Grid<'_, T> {
        Grid::new(&mut self[..rows * width], width)
    }

    /// `rows` rows of `width` values from `offset`. Whoever writes them must also rule out slices of the buffer.
    #[inline]
    pub fn shared(&self, offset: usize, rows: usize, width: usize) -> Grid<'_, T> {
        assert!(offset + rows * width <= self.len);
        let start = self.bytes.start().cast::<T>().wrapping_add(offset);
        Grid { start, rows, width, stride: width, borrow: PhantomData }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes)
    }
}

/// `rows` rows of `width` values, in a vector that grows to the largest call.
pub fn grown<T: Pod>(values: &mut Vec<T>, rows: usize, width: usize) -> Grid<'_, T> {
    if values.len() < rows * width {
        values.resize(rows * width, T::zeroed());
    }
    Grid::new(&mut values[..rows * width], width)
}

/// A rectangle of values, whose parts tasks may write at the same time. Bounds are checked; sharing is not.
#[derive(Clone, Copy)]
pub struct Grid<'a, T> {
    start: *mut T,
    rows: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: every access is `unsafe`, and its caller answers for data races.
unsafe impl<T: Send + Sync> Send for Grid<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        Grid { start: values.as_mut_ptr(), rows: values.len() / width, width, stride: width, borrow: PhantomData }
    }

    /// A grid that nobody may `write`.
    pub fn read_only(values: &'a [T], width: usize) -> Self {
        let start = values.as_ptr().cast_mut();
        Grid { start, rows: values.len() / width, width, stride: width, borrow: PhantomData }
    }

    /// The first row of `grid`, so many times. Nobody may `write` it.
    pub fn repeating(grid: Self, rows: usize) -> Self {
        Grid { rows, stride: 0, ..grid.rows(0..1) }
    }

    pub fn height(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        Grid { start: self.start.wrapping_add(rows.start * self.stride), rows: rows.len(), ..self }
    }

    #[inline]
    pub fn columns(self, first: usize, width: usize) -> Self {
        assert!(first + width <= self.width);
        Grid { start: self.start.wrapping_add(first), width, ..self }
    }

    #[inline(always)]
    pub fn address(&self, row: usize) -> *mut T {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.stride)
    }

    /// # Safety
    /// Nobody writes this row of the rectangle while the slice lives.
    #[inline(always)]
    pub unsafe fn read(&self, row: usize) -> &'a [T] {
        // SAFETY: the row lies within the borrowed slice, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.address(row), self.width) }
    }

    /// # Safety
    /// Nobody else uses this row of the rectangle while the slice lives, and the grid is not `read_only`.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the row lies within the borrowed slice, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.address(row), self.width) }
    }
}
