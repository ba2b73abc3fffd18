//! A participant of your own: a folder in which files appear only when a transaction commits.
//!
//! Run it with `cargo run --example participant`. It puts the participant through the conformance
//! suite. To stay short it blocks on the file system, and keeps a branch's files in a folder of
//! their own, which is renamed from `prepared/` to `committed/`.

use std::any::Any;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use handfast::conformance::{Fixture, TestBranch, check_participant};
use handfast::participant::{
    Branch, BranchContext, CommitFailure, Content, Enlist, Finish, Participant, Prepared,
    PreparedId, Scan, Vote, Work,
};
use handfast::{BoxError, ResourceError, Xid};

#[derive(Clone)]
struct Folder(PathBuf);

impl Folder {
    fn path(&self, stage: &str, xid: &Xid) -> PathBuf {
        self.0
            .join(stage)
            .join(&*String::from_utf8_lossy(xid.global_id()))
    }

    /// A rename is atomic, so only one caller moves a branch on.
    fn advance(&self, xid: &Xid, from: &str, to: &str) -> Result<Finish, ResourceError> {
        match fs::rename(self.path(from, xid), self.path(to, xid))
            .and_then(|()| sync(&self.0.join(to)))
        {
            Ok(()) => Ok(Finish::Done),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Finish::UnknownXid),
            Err(error) => Err(ResourceError::unavailable(error)),
        }
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

#[async_trait]
impl Participant for Folder {
    fn name(&self) -> &str {
        "folder"
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        Ok(Box::new(Files {
            folder: self.clone(),
            xid: context.xid.clone(),
            unwritten: Mutex::new(Some(Vec::new())),
        }))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        let mut prepared = Vec::new();
        for entry in fs::read_dir(self.0.join("prepared")).map_err(ResourceError::unavailable)? {
            let global_id = entry.map_err(ResourceError::unavailable)?.file_name();
            let xid = Xid::new(
                Xid::HANDFAST_FORMAT_ID,
                global_id.as_encoded_bytes(),
                self.name().as_bytes(),
            );
            prepared.extend(xid.map(|xid| Prepared {
                id: PreparedId::Xid(xid),
                age: None,
            }));
        }
        Ok(Scan {
            server: self.0.display().to_string(),
            prepared,
        })
    }

    async fn commit(&self, xid: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        self.advance(xid, "prepared", "committed")
    }

    async fn rollback(&self, xid: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        self.advance(xid, "prepared", "discarded")
    }

    async fn forget(&self, _: &Xid) -> Result<(), ResourceError> {
        Ok(())
    }
}

struct Files {
    folder: Folder,
    xid: Xid,
    /// Names and contents. `None` once the branch takes no more work.
    unwritten: Mutex<Option<Vec<(String, String)>>>,
}

impl Files {
    fn add(&self, name: &str, content: &str) -> Result<(), BoxError> {
        let mut unwritten = self
            .unwritten
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        unwritten
            .as_mut()
            .ok_or("the transaction is over")?
            .push((name.to_owned(), content.to_owned()));
        Ok(())
    }

    fn close(&self) -> Vec<(String, String)> {
        self.unwritten
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
            .unwrap_or_default()
    }

    fn write_draft(&self) -> io::Result<()> {
        let draft = self.folder.path("drafts", &self.xid);
        fs::create_dir(&draft)?;
        for (name, content) in self.close() {
            let mut file = File::create(draft.join(name))?;
            file.write_all(content.as_bytes())?;
            file.sync_all()?;
        }
        sync(&draft)
    }
}

#[async_trait]
impl Branch for Files {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        Ok(Work {
            content: Content::Rows,
            can_prepare: true,
        })
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        self.write_draft().map_err(ResourceError::unavailable)?;
        self.folder.advance(&self.xid, "drafts", "prepared")?;
        Ok(Vote::Prepared {
            server: self.folder.0.display().to_string(),
            receipt: None,
        })
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        self.folder.commit(&self.xid, None).await
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        self.write_draft()
            .map_err(|error| CommitFailure::RolledBack(ResourceError::unavailable(error)))?;
        self.folder
            .advance(&self.xid, "drafts", "committed")
            .map(drop)
            .map_err(CommitFailure::Unknown)
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        self.close();
        self.folder.rollback(&self.xid, None).await
    }
}

impl Enlist for Folder {
    type Guard<'t> = &'t Files;

    fn participant(&self) -> Arc<dyn Participant> {
        Arc::new(self.clone())
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        _: &'t BranchContext,
    ) -> BoxFuture<'t, Result<&'t Files, ResourceError>> {
        Box::pin(async {
            work.downcast_ref()
                .ok_or_else(|| ResourceError::setup("this is not a folder"))
        })
    }
}

impl Fixture for Folder {
    type Resource = Self;

    async fn open(&self) -> Result<Self, BoxError> {
        Ok(self.clone())
    }

    async fn write(&self, folder: &Self, branch: &TestBranch, key: &str) -> Result<(), BoxError> {
        branch.guard(folder).await?.add(key, "content")
    }

    async fn count(&self, key: &str) -> Result<usize, BoxError> {
        let branches = fs::read_dir(self.0.join("committed"))?.collect::<io::Result<Vec<_>>>()?;
        Ok(branches
            .iter()
            .filter(|branch| branch.path().join(key).exists())
            .count())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let root = tempfile::tempdir()?;
    for stage in ["drafts", "prepared", "committed", "discarded"] {
        fs::create_dir(root.path().join(stage))?;
    }
    check_participant(&Folder(root.path().to_owned())).await?;
    println!("the folder conforms");
    Ok(())
}

#[test]
fn runs() -> Result<(), BoxError> {
    main()
}
