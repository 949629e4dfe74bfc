//! Vectors for payloads that must wait, kept so that a busy connection stops allocating.

/// The most bytes of capacity to keep.
const MOST: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Spare {
    vectors: Vec<Vec<u8>>,
    capacity: usize,
}

impl Spare {
    /// An empty vector.
    pub(super) fn take(&mut self) -> Vec<u8> {
        self.vectors.pop().inspect(|vector| self.capacity -= vector.capacity()).unwrap_or_default()
    }

    pub(super) fn copy_of(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut vector = self.take();
        vector.extend_from_slice(bytes);
        vector
    }

    pub(super) fn put(&mut self, mut vector: Vec<u8>) {
        if vector.capacity() != 0 && self.capacity + vector.capacity() <= MOST {
            vector.clear();
            self.capacity += vector.capacity();
            self.vectors.push(vector);
        }
    }
}
