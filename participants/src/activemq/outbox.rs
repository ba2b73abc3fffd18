//! A branch's sends, kept until it votes: in memory up to a limit, then in a temporary file.

use std::io::{self, SeekFrom};

use bytes::{Buf, BufMut, Bytes};
use handfast_coordinator::ResourceError;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use super::openwire::Packed;

/// How many bytes of frames make a chunk, which is written to the broker in one go. It can be
/// larger by one message.
const CHUNK_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Outbox {
    /// The last chunk.
    recent: Vec<Packed>,
    recent_bytes: usize,
    /// The earlier chunks. The file has no name, so it goes when it is closed.
    file: Option<Box<File>>,
    /// Where each of them starts in the file, and its length.
    spilled: Vec<(u64, usize)>,
    largest_frame: usize,
}

impl Outbox {
    /// Adds a send. If this fails or is dropped, the outbox is as it was.
    pub async fn push(&mut self, send: Packed) -> Result<(), ResourceError> {
        if self.recent_bytes >= CHUNK_BYTES {
            Box::pin(self.spill()).await.map_err(file_error)?;
        }
        self.recent_bytes += send.frame_size();
        self.largest_frame = self.largest_frame.max(send.frame_size());
        self.recent.push(send);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty()
    }

    pub fn largest_frame(&self) -> usize {
        self.largest_frame
    }

    /// How many chunks come before the last.
    pub fn earlier_chunks(&self) -> usize {
        self.spilled.len()
    }

    pub fn last_chunk(&self) -> &[Packed] {
        &self.recent
    }

    pub async fn earlier_chunk(&mut self, index: usize) -> Result<Vec<Packed>, ResourceError> {
        Box::pin(self.read(index)).await.map_err(file_error)
    }

    async fn spill(&mut self) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(self.recent_bytes);
        for part in self.recent.iter().flat_map(|send| [&send.head, &send.tail]) {
            chunk.put_u64(part.len() as u64);
            chunk.put_slice(part);
        }
        let start = self
            .spilled
            .last()
            .map_or(0, |&(start, length)| start + length as u64);
        let file = self.file_at(start).await?;
        file.write_all(&chunk).await?;
        file.flush().await?;
        self.spilled.push((start, chunk.len()));
        self.recent.clear();
        self.recent_bytes = 0;
        Ok(())
    }

    async fn read(&mut self, index: usize) -> io::Result<Vec<Packed>> {
        let (start, length) = self.spilled[index];
        let mut chunk = vec![0; length];
        self.file_at(start).await?.read_exact(&mut chunk).await?;
        let mut chunk = Bytes::from(chunk);
        let mut part = || {
            let length = chunk.try_get_u64().ok()?;
            Some(chunk.split_to(length as usize))
        };
        Ok(std::iter::from_fn(|| {
            Some(Packed {
                head: part()?,
                tail: part()?,
            })
        })
        .collect())
    }

    async fn file_at(&mut self, position: u64) -> io::Result<&mut File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => Box::new(tempfile::tempfile()?.into()),
        };
        let file = self.file.insert(file);
        file.seek(SeekFrom::Start(position)).await?;
        Ok(file)
    }
}

fn file_error(error: io::Error) -> ResourceError {
    ResourceError::unavailable(format!(
        "cannot keep a large transaction's messages in {}: {error}",
        std::env::temp_dir().display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(number: u32) -> Packed {
        Packed {
            head: Bytes::from_static(b"head"),
            tail: number.to_be_bytes().to_vec().into(),
        }
    }

    #[tokio::test]
    async fn a_million_sends_come_back_in_order_and_few_stay_in_memory() {
        let mut outbox = Outbox::default();
        for number in 0..1_000_000 {
            outbox.push(numbered(number)).await.unwrap();
        }
        assert!(outbox.recent.capacity() <= 8192);
        let mut expected = (0..1_000_000).map(numbered);
        for index in 0..outbox.earlier_chunks() {
            let chunk = outbox.earlier_chunk(index).await.unwrap();
            assert!(chunk.into_iter().all(|send| Some(send) == expected.next()));
        }
        assert!(outbox.last_chunk().iter().cloned().eq(expected));
    }
}
