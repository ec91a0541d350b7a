//! What client commands print. Objects go to standard output, and all else to standard error.

mod columns;
mod diff;
mod format;
mod printer;
pub mod progress;
mod sort;
mod summary;
mod table;
mod tables;

use std::io::{self, Write};

use anyhow::Result;
pub use format::{Format, Output};
pub use printer::Printer;
use rustix::event::{PollFd, PollFlags, poll};
pub use sort::SortBy;
pub use summary::{Summary, age};
pub use table::Table;

pub fn line(text: &str) -> Result<()> {
    progress::make_room(io::stdout());
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

pub fn notice(text: &str) {
    progress::clear();
    writeln!(io::stderr().lock(), "{}", printable(text)).ok();
}

pub fn warn(text: &str) {
    notice(&format!("warning: {text}"));
}

/// Escapes control characters: some kinds allow them in names, and a terminal would obey them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Completes when standard output is a pipe that nobody reads, so that `| head` ends a quiet watch.
pub async fn pipe_closed() {
    // Asked for no events, `poll` reports only errors and hang-ups.
    let wait = || {
        rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None)
        })
    };
    if !matches!(tokio::task::spawn_blocking(wait).await, Ok(Ok(_))) {
        std::future::pending().await
    }
}
