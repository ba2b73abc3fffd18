//! A certificate for a private server.

use std::path::PathBuf;

use super::process::Process;
use crate::Result;

const FILE: &str = "tls.pem";

impl Process {
    /// Puts a key and a self-signed certificate for 127.0.0.1 in [`Process::certificate`].
    pub(super) async fn make_certificate(&self) -> Result<()> {
        let mut request = self.command("openssl");
        request.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
        request.args(["-keyout", FILE, "-out", FILE, "-subj", "/CN=broker"]);
        request.args(["-addext", "subjectAltName=IP:127.0.0.1"]);
        request.args(["-addext", "basicConstraints=critical,CA:FALSE"]);
        self.run(&mut request).await
    }

    pub(super) fn certificate(&self) -> PathBuf {
        self.folder().join(FILE)
    }
}
