use std::io;
use std::path::PathBuf;

use kvcache_proto::VersionMismatch;
use kvcache_transfer::PlanError;
use kvcache_transfer::gpu::GpuError;

use crate::timeouts::CALL_TIMEOUT;

/// To an engine these all mean the same: a miss, or a store that did not happen.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no daemon is listening on {0}")]
    NoDaemon(PathBuf),
    #[error("cannot connect to {0}: {1}")]
    Connect(PathBuf, String),
    #[error(transparent)]
    Version(#[from] VersionMismatch),
    #[error("the daemon did not answer within {CALL_TIMEOUT:?}")]
    Timeout,
    #[error("the daemon is too slow to answer")]
    Overdue,
    #[error("the connection to the daemon was lost: {0}")]
    Lost(String),
    #[error("the daemon refused the call: {0}")]
    Refused(String),
    #[error("cannot map the pool: {0}")]
    Map(String),
    #[error(transparent)]
    Copy(#[from] GpuError),
    #[error("invalid job: {0}")]
    InvalidJob(String),
    #[error("too many jobs are queued")]
    QueueFull,
}

impl Error {
    pub(crate) fn connect(socket: impl Into<PathBuf>, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                Self::NoDaemon(socket.into())
            }
            _ => Self::Connect(socket.into(), error.to_string()),
        }
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        use tonic::Code::{
            FailedPrecondition, InvalidArgument, NotFound, OutOfRange, ResourceExhausted,
        };
        // A status that has a source comes from a transport failure, and not from the daemon.
        let from_daemon = std::error::Error::source(&status).is_none();
        match status.code() {
            FailedPrecondition | InvalidArgument | NotFound | OutOfRange | ResourceExhausted
                if from_daemon =>
            {
                Self::Refused(status.message().into())
            }
            _ => Self::Lost(status.message().into()),
        }
    }
}

impl From<PlanError> for Error {
    fn from(error: PlanError) -> Self {
        Self::InvalidJob(error.to_string())
    }
}
