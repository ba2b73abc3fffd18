//! Writing to standard output so that a reader who leaves early takes no unread line along.
//!
//! A write to a pipe succeeds as soon as the kernel has the bytes. Left at that, `| head -1` would
//! consume a buffer's worth of messages that nobody saw.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;

/// A reader that stays but does not read may be waiting for this process to end.
const READER_PATIENCE: Duration = Duration::from_secs(2);
/// Most readers take a line within this time, which is shorter than any sleep.
const BUSY_WAIT: Duration = Duration::from_micros(300);

/// Standard output, unbuffered.
pub struct Output {
    file: File,
    is_pipe: bool,
}

impl Output {
    pub fn stdout() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let is_pipe = file.metadata()?.file_type().is_fifo();
        Ok(Self { file, is_pipe })
    }

    /// Returns once the reader has taken `line`, or has shown that it is in no hurry to.
    pub fn write_line(&self, line: &str) -> io::Result<()> {
        let reader_keeps_up = self.is_pipe && self.is_drained()?;
        (&self.file).write_all(format!("{line}\n").as_bytes())?;
        let written = Instant::now();
        while reader_keeps_up && !self.is_drained()? && written.elapsed() < READER_PATIENCE {
            if written.elapsed() < BUSY_WAIT {
                std::thread::yield_now();
            } else if self.reader_has_gone() && !self.is_drained()? {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        Ok(())
    }

    fn is_drained(&self) -> io::Result<bool> {
        Ok(ioctl_fionread(&self.file)? == 0)
    }

    /// Waits a moment for that to happen.
    pub fn reader_has_gone(&self) -> bool {
        let moment = Timespec {
            tv_sec: 0,
            tv_nsec: 200_000,
        };
        // With no events asked for, only a hang-up is reported.
        let mut pipe = [PollFd::new(&self.file, PollFlags::empty())];
        poll(&mut pipe, Some(&moment)).is_ok_and(|ready| ready > 0)
    }
}
