//! The sending half of a socket. A caller writes what the socket takes at once, which spares
//! waking a task, and the connection's task writes the rest.

use std::io::ErrorKind;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use handfast_coordinator::ResourceError;
use tokio::io::AsyncWriteExt;

use super::connection::Shared;
use super::socket::{Writer, io_error};

pub(super) struct Outlet {
    writer: Writer,
    /// What has left the encoder and has not been written, until it is all flushed.
    unsent: Option<Bytes>,
}

impl Outlet {
    pub fn new(writer: Writer) -> Self {
        let unsent = None;
        Self { writer, unsent }
    }

    /// If this is dropped, the next call carries on.
    async fn send(&mut self) -> Result<(), ResourceError> {
        if let Some(unsent) = &mut self.unsent {
            // `write_all_buf` would make a vectored call, which costs the kernel more.
            while !unsent.is_empty() {
                match self.writer.write(unsent).await.map_err(io_error)? {
                    0 => return Err(io_error(ErrorKind::WriteZero.into())),
                    written => unsent.advance(written),
                }
            }
            self.writer.flush().await.map_err(io_error)?;
        }
        self.unsent = None;
        Ok(())
    }
}

impl Shared {
    pub fn send_without_waiting(&self) {
        let Some(mut outlet) = self.take_outlet() else {
            return;
        };
        match outlet.send().now_or_never() {
            Some(Err(cause)) => self.fail(&cause),
            _ => self.return_outlet(outlet),
        }
    }

    pub async fn keep_sending(&self) -> Result<(), ResourceError> {
        loop {
            self.has_output.notified().await;
            if let Some(mut outlet) = self.take_outlet() {
                outlet.send().await?;
                self.return_outlet(outlet);
            }
        }
    }

    fn take_outlet(&self) -> Option<Outlet> {
        let mut wire = self.wire.lock();
        let mut outlet = wire.outlet.take()?;
        outlet.unsent.get_or_insert_with(|| wire.out.take());
        Some(outlet)
    }

    /// Whoever found it absent has left their commands to this.
    fn return_outlet(&self, outlet: Outlet) {
        let mut wire = self.wire.lock();
        if outlet.unsent.is_some() || !wire.out.is_empty() {
            self.has_output.notify_one();
        }
        wire.outlet = wire.failure.is_none().then_some(outlet);
    }
}
