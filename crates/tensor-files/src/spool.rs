//! Nameless temporary files, for elements that cannot be read where they are: in a pipe, or deflated.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use crossgemm_api::{Error, ErrorKind, Result};

use crate::draft::free_space;
use crate::{Bytes, available_memory};

pub(crate) struct Spool {
    file: File,
    /// The most that it takes: the temporary folder may be in memory, and the file is mapped.
    room: u64,
}

fn failed(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::invalid(format!("cannot be copied to {} (TMPDIR): {error}", folder.display()))
}

impl Spool {
    /// An empty one, if there is room for `len` bytes.
    pub fn with_room(len: u64) -> Result<Self> {
        let file = tempfile::tempfile().map_err(failed)?;
        let room = free_space(&file).min(available_memory().unwrap_or(u64::MAX));
        let spool = Self { file, room };
        spool.check(len).map(|()| spool)
    }

    fn check(&self, len: u64) -> Result<()> {
        if len <= self.room {
            return Ok(());
        }
        let message = format!(
            "needs a copy of {}, but memory and {} (TMPDIR) have room for {}; a plain file needs none",
            Bytes(len),
            std::env::temp_dir().display(),
            Bytes(self.room)
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// The file with all of `input`, and its length. `unreadable` words a failure of the input.
    pub fn fill(
        self,
        mut input: impl Read,
        unreadable: fn(io::Error) -> Error,
    ) -> Result<(File, u64)> {
        // `io::copy` would not tell which side failed.
        let (mut output, mut chunk) = (BufWriter::new(&self.file), vec![0; 1 << 18]);
        let mut len = 0;
        loop {
            let count = match input.read(&mut chunk) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count.map_err(unreadable)?,
            };
            len += count as u64;
            self.check(len)?;
            output.write_all(&chunk[..count]).map_err(failed)?;
        }
        output.flush().map_err(failed)?;
        drop(output);
        Ok((self.file, len))
    }
}
