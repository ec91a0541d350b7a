//! How large a run is.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Size {
    pub rounds: u32,
    divisor: usize,
    /// What share of its full length each timed window lasts.
    time_scale: f64,
}

impl Size {
    pub const TINY: Self = Self { rounds: 1, divisor: 200, time_scale: 0.05 };

    pub fn shrunk_by(divisor: u32) -> Self {
        Self { rounds: 3, divisor: divisor as usize, time_scale: 1.0 }
    }

    /// The number of objects or subscribers that stands for `full`.
    pub fn of(&self, full: usize) -> usize {
        (full / self.divisor).max(4)
    }

    pub fn window(&self, full_seconds: u64) -> Duration {
        Duration::from_secs(full_seconds).mul_f64(self.time_scale)
    }

    /// How often to do what a full run does `full` times.
    pub fn repeats(&self, full: u32) -> u32 {
        (f64::from(full) * self.time_scale).ceil() as u32
    }

    /// At toy size nothing is starved, so a lost event is a bug and not a result.
    pub fn tolerates_loss(&self) -> bool {
        self.divisor < Self::TINY.divisor
    }

    /// Each round's sides, which take turns at going first.
    pub fn alternate<T: Clone, const N: usize>(
        &self,
        sides: [T; N],
    ) -> impl Iterator<Item = [T; N]> + use<T, N> {
        (0..self.rounds as usize).map(move |round| {
            let mut sides = sides.clone();
            sides.rotate_left(round % N);
            sides
        })
    }
}
