//! What a gateway holds on to between rounds, and whether that grows over a run.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub resident_bytes: usize,
    pub tasks: usize,
    pub sockets: usize,
}

/// The medians of a run's second quarter, when warming up is over, and of its last.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub early: Footprint,
    pub late: Footprint,
}

impl Growth {
    /// `None` if there are too few rounds to tell.
    pub fn of(rounds: &[Footprint]) -> Option<Self> {
        let quarter = Some(rounds.len() / 4).filter(|quarter| *quarter > 0)?;
        let (early, late) = (&rounds[quarter..2 * quarter], &rounds[rounds.len() - quarter..]);
        Some(Self { early: median(early), late: median(late) })
    }

    /// The slack is for the allocator, and for idle connections to the apiserver.
    pub fn is_flat(&self) -> bool {
        let Self { early, late } = self;
        late.resident_bytes <= early.resident_bytes + (8 << 20)
            && late.tasks <= early.tasks + 10
            && late.sockets <= early.sockets + 10
    }
}

fn median(rounds: &[Footprint]) -> Footprint {
    let of = |measure: fn(&Footprint) -> usize| {
        let mut values: Vec<_> = rounds.iter().map(measure).collect();
        values.sort_unstable();
        values[values.len() / 2]
    };
    Footprint {
        resident_bytes: of(|round| round.resident_bytes),
        tasks: of(|round| round.tasks),
        sockets: of(|round| round.sockets),
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mebibytes = self.resident_bytes as f64 / f64::from(1 << 20);
        write!(f, "{mebibytes:.1} MiB, {} tasks, {} sockets", self.tasks, self.sockets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_leak_is_not_flat_but_warming_up_and_a_spike_are() {
        let is_flat = |round: &dyn Fn(usize) -> (usize, usize, usize)| {
            let rounds = (0..40).map(round).map(|(mebibytes, tasks, sockets)| Footprint {
                resident_bytes: mebibytes << 20,
                tasks,
                sockets,
            });
            Growth::of(&rounds.collect::<Vec<_>>()).unwrap().is_flat()
        };
        assert!(is_flat(&|n| (10 * n.min(5), if n == 39 { 500 } else { 9 }, 9)));
        assert!(!is_flat(&|n| (n, 9, 9)));
        assert!(!is_flat(&|n| (50, n, 9)));
        assert!(!is_flat(&|n| (50, 9, n)));
        assert!(Growth::of(&[Footprint::default(); 3]).is_none());
    }
}
