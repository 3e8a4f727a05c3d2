//! A shared, read-only run of weight bytes.

use std::ops::{Deref, Range};
use std::sync::Arc;

use esker_os::{Advice, DirectReader, HugeBuffer, MappedFile, READS_AT_ONCE};

use crate::checkpoint::Converted;

/// Looking at the bytes in place brings them into RAM, from a file or a checkpoint; [`Bytes::read_into`] does not.
#[derive(Clone)]
pub struct Bytes {
    store: Arc<Store>,
    range: Range<usize>,
}

enum Store {
    Heap(Vec<u8>),
    Huge(HugeBuffer),
    File(MappedFile),
    Converted(Arc<Converted>),
    /// Only a length: the weights of a model that is planned before it is downloaded.
    Absent,
}

/// What absent bytes are read as. In every format it makes ordinary numbers, so that a model passes its checks.
const FILLER: u8 = 0x3C;

impl Store {
    fn all(&self) -> &[u8] {
        match self {
            Store::Heap(bytes) => bytes,
            Store::Huge(buffer) => buffer,
            Store::File(file) => file,
            Store::Converted(tensor) => tensor.all(),
            Store::Absent => panic!("a model that is only an outline was run"),
        }
    }
}

impl Bytes {
    fn new(store: Store) -> Bytes {
        Bytes { range: 0..store.all().len(), store: Arc::new(store) }
    }

    pub(crate) fn converted(tensor: Arc<Converted>) -> Bytes {
        Bytes { range: 0..tensor.len(), store: Arc::new(Store::Converted(tensor)) }
    }

    pub(crate) fn absent(len: usize) -> Bytes {
        Bytes { range: 0..len, store: Arc::new(Store::Absent) }
    }

    pub(crate) fn conversion(&self) -> Option<Arc<Converted>> {
        if let Store::Converted(tensor) = &*self.store { Some(tensor.clone()) } else { None }
    }

    /// Unlike the slice's own `len`, this does not look at the bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub fn slice(&self, range: Range<usize>) -> Bytes {
        Bytes { store: self.store.clone(), range: self.in_store(range) }
    }

    /// Copies `out.len()` bytes from `offset` without making a file's pages resident in this process.
    pub fn read_into(&self, offset: usize, out: &mut [u8]) -> std::io::Result<()> {
        let range = self.in_store(offset..offset + out.len());
        match &*self.store {
            Store::File(file) => return file.read_at(range.start, out),
            Store::Converted(tensor) => return tensor.read_into(range.start, out),
            Store::Absent => out.fill(FILLER),
            memory => out.copy_from_slice(&memory.all()[range]),
        }
        Ok(())
    }

    /// Whether the bytes take RAM for as long as they live. A file's take it only while they are looked at.
    pub fn is_in_memory(&self) -> bool {
        match &*self.store {
            Store::Heap(_) | Store::Huge(_) => true,
            Store::File(_) | Store::Absent => false,
            Store::Converted(tensor) => tensor.in_ram().is_some(),
        }
    }

    pub fn is_mapped(&self) -> bool {
        matches!(*self.store, Store::File(_))
    }

    /// Tells the system what will happen to a part of a file. Does nothing to other bytes.
    pub fn advise(&self, range: Range<usize>, advice: Advice) {
        if let Store::File(file) = &*self.store {
            file.advise(self.in_store(range), advice);
        }
    }

    /// For one thread's reads of up to `most_bytes`, here and there.
    pub fn scattered_reader(&self, most_bytes: usize) -> ScatteredReader {
        let direct = if let Store::File(file) = &*self.store { DirectReader::open(file, most_bytes) } else { None };
        ScatteredReader { bytes: self.clone(), direct }
    }

    /// Whether both are the very same bytes, as a tied output is with the embedding.
    pub fn is_same(&self, other: &Bytes) -> bool {
        Arc::ptr_eq(&self.store, &other.store) && self.range == other.range
    }

    fn in_store(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.range.len());
        self.range.start + range.start..self.range.start + range.end
    }
}

/// [`Bytes::read_into`], but round the system's cache of files where the file system allows it.
pub struct ScatteredReader {
    bytes: Bytes,
    direct: Option<DirectReader>,
}

impl ScatteredReader {
    /// The most offsets that `read_each` takes.
    pub const AT_ONCE: usize = READS_AT_ONCE;

    pub fn read_into(&mut self, offset: usize, out: &mut [u8]) -> std::io::Result<()> {
        match &mut self.direct {
            Some(direct) => direct.read_at(self.bytes.in_store(offset..offset + out.len()).start, out),
            None => self.bytes.read_into(offset, out),
        }
    }

    /// As [`DirectReader::add_queue`].
    pub fn add_queue(&mut self) -> bool {
        self.direct.as_mut().is_some_and(DirectReader::add_queue)
    }

    /// As [`DirectReader::read_each`].
    pub fn read_each(
        &mut self,
        offsets: impl ExactSizeIterator<Item = usize>,
        out: &mut [u8],
        beside: Option<&mut dyn FnMut()>,
    ) -> std::io::Result<()> {
        let (count, bytes) = (offsets.len(), out.len() / offsets.len());
        let Some(direct) = &mut self.direct else {
            beside.into_iter().for_each(|work| work());
            return offsets.zip(out.chunks_exact_mut(bytes)).try_for_each(|(at, out)| self.bytes.read_into(at, out));
        };
        let places = &mut [0; READS_AT_ONCE][..count];
        places.iter_mut().zip(offsets).for_each(|(place, at)| *place = self.bytes.in_store(at..at + bytes).start);
        direct.read_each(places, out, beside)
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Bytes {
        Bytes::new(Store::Heap(bytes))
    }
}

impl From<HugeBuffer> for Bytes {
    fn from(buffer: HugeBuffer) -> Bytes {
        Bytes::new(Store::Huge(buffer))
    }
}

impl From<MappedFile> for Bytes {
    fn from(file: MappedFile) -> Bytes {
        Bytes::new(Store::File(file))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.store.all()[self.range.clone()]
    }
}
