//! Hashes of objects and of sets of objects.

/// A set's digest is the sum of its members', so it depends on neither order nor history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Digest(pub u128);

impl Digest {
    pub fn of(content: impl AsRef<[u8]>) -> Self {
        let mut bytes = [0; 16];
        bytes.copy_from_slice(&blake3::hash(content.as_ref()).as_bytes()[..16]);
        Self(u128::from_le_bytes(bytes))
    }

    pub fn add(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }

    pub fn subtract(&mut self, other: Self) {
        self.0 = self.0.wrapping_sub(other.0);
    }
}
