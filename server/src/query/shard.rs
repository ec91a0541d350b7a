//! Splits objects among a controller's replicas, by UID.

use std::fmt;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    pub fn new(index: u32, count: u32) -> Result<Self, String> {
        let last = count.checked_sub(1).ok_or("needs a count of at least 1")?;
        let problem =
            || format!("has the index {index}, but {count} shards count from 0 to {last}");
        (index <= last).then_some(Self { index, count }).ok_or_else(problem)
    }

    pub fn holds(self, uid: &str) -> bool {
        (u128::from(fnv1a(uid)) * u128::from(self.count)) >> 64 == u128::from(self.index)
    }
}

fn fnv1a(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_fnv_1a_and_its_high_bits_choose() {
        assert_eq!([fnv1a("a"), fnv1a("foobar")], [0xaf63_dc4c_8601_ec8c, 0x8594_4171_f739_67e8]);
        let holders: Vec<_> =
            (0..256).filter(|index| Shard::new(*index, 256).unwrap().holds("a")).collect();
        assert_eq!(holders, [0xaf]);
        assert!(Shard::new(0, 0).is_err() && Shard::new(3, 3).is_err());
    }
}
