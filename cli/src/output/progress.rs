//! One line on the terminal while a first sync takes long.

use std::{
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const ERASE_LINE: &str = "\r\x1b[K";

static SHOWN: AtomicBool = AtomicBool::new(false);

/// Dropping it erases the line.
pub struct Progress {
    began: Instant,
    ticks: Interval,
}

impl Progress {
    pub fn start() -> Self {
        let mut ticks =
            interval_at(Instant::now() + Duration::from_secs(1), Duration::from_millis(250));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Self { began: Instant::now(), ticks }
    }

    /// Redraws when that is due. Cancel-safe.
    pub async fn show(&mut self, objects: usize) {
        self.ticks.tick().await;
        if io::stderr().is_terminal() {
            let count = if objects > 0 { format!(", {objects} objects") } else { String::new() };
            SHOWN.store(true, Ordering::Relaxed);
            write!(io::stderr(), "{ERASE_LINE}Loading: {}s{count}", self.began.elapsed().as_secs())
                .ok();
        }
    }

    pub async fn during<T>(work: impl Future<Output = T>) -> T {
        let (mut progress, mut work) = (Self::start(), std::pin::pin!(work));
        loop {
            tokio::select! {
                done = &mut work => return done,
                () = progress.show(0) => {}
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        clear();
    }
}

pub fn clear() {
    if SHOWN.swap(false, Ordering::Relaxed) {
        write!(io::stderr(), "{ERASE_LINE}").ok();
    }
}

/// Erases the line if this output would land on it.
pub fn make_room(output: impl IsTerminal) {
    if SHOWN.load(Ordering::Relaxed) && output.is_terminal() {
        clear();
    }
}
