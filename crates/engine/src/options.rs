//! What an engine may do to save time. None of it concerns the devices.

use std::fs::DirBuilder;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub speculation: Speculation,
    /// Whether the first stages run a lone reply's next token while the others run this one. `None` leaves it to
    /// measured speeds.
    pub pipeline_windows: Option<bool>,
    /// The most RAM for conversations that have left the devices, and for the states that those shelve.
    pub cache_bytes: usize,
    /// Where the conversations in RAM are written too.
    pub folder: Option<Folder>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Speculation {
    /// Drafts after each token, as far as there are any. `None` leaves the number to measured acceptance and cost.
    pub drafts: Option<usize>,
    /// The draft layer stops where its likeliest token has a lower probability.
    pub least_confidence: f32,
}

impl Speculation {
    pub const OFF: Speculation = Speculation { drafts: Some(0), least_confidence: 0.0 };
}

#[derive(Clone, Debug)]
pub struct Folder {
    pub path: PathBuf,
    /// The most that this model's files may take.
    pub bytes: u64,
    /// Differs between any two models whose weights do.
    pub model: Vec<u8>,
}

impl Folder {
    /// Makes the folder and any above it, for this user alone, and sees that it takes files. A full disk is no fault.
    pub fn check(path: &Path) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let made = builder.recursive(true).create(path).and_then(|()| tempfile::tempfile_in(path));
        made.map(drop).or_else(|error| {
            if is_full(&error) {
                return Ok(());
            }
            let cure = "give --conversation-dir a folder that you can write to";
            let message = format!("cannot keep conversations in {} ({error}); {cure}", path.display());
            Err(io::Error::new(error.kind(), message))
        })
    }
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
