//! TLS connections. The `redis` crate's own would take their provider from the whole process, and
//! cannot check a Cluster node under another name.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, RedisError, aio::MultiplexedConnection,
};
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        ResolvesClientCert, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::CryptoProvider,
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName, UnixTime,
        pem::{self, PemObject},
    },
    sign::CertifiedKey,
};
use tidegate_core::StoreError;
use tidegate_store::tls::{client_config, system_roots};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::{
    dial::Connection,
    error::{config, describe, unavailable},
    target::{Address, TlsFiles},
};

#[derive(Clone)]
pub(crate) struct Tls {
    files: TlsFiles,
    /// Empty if the URL has a `cacert`.
    system_roots: Arc<RootCertStore>,
    names: Vec<ServerName<'static>>,
}

impl Tls {
    /// `hosts` are those in the URL.
    pub(crate) fn new(files: TlsFiles, hosts: &[Address]) -> Result<Self, StoreError> {
        let roots = if files.ca.is_some() { RootCertStore::empty() } else { system_roots() };
        let names = hosts.iter().flat_map(|(host, _)| ServerName::try_from(host.clone())).collect();
        let tls = Self { files, system_roots: roots.into(), names };
        // Files that cannot work are an error here, and not at the first call.
        tls.load()?;
        Ok(tls)
    }

    /// Reads the files. Each connection does, since certificates are renewed while a process runs.
    fn load(&self) -> Result<(ClientConfig, Arc<Identity>), StoreError> {
        let builder = client_config()?;
        let provider = builder.crypto_provider().clone();
        let key = self.files.identity.as_ref().map(|(cert, key)| read_key(cert, key, &provider));
        let identity = Arc::new(Identity { key: key.transpose()?, was_asked_for: false.into() });

        let given = self.files.ca.as_ref().map(|path| read_certificates("cacert", path));
        let given = given.transpose()?.unwrap_or_default();
        let mut roots = self.system_roots.clone();
        if !given.is_empty() {
            Arc::make_mut(&mut roots).add_parsable_certificates(given.iter().cloned());
        }
        let chain = WebPkiServerVerifier::builder_with_provider(roots, provider).build();
        let chain = chain.map_err(|error| {
            config("there is no root certificate; name a PEM file of them with ?cacert=PATH")
                .caused_by(error)
        })?;
        let verifier = Arc::new(Verifier { chain, given, names: self.names.clone() });
        let client = builder.dangerous().with_custom_certificate_verifier(verifier);
        Ok((client.with_client_cert_resolver(identity.clone()), identity))
    }

    pub(crate) async fn connect(
        &self,
        info: &ConnectionInfo,
        settings: AsyncConnectionConfig,
    ) -> Result<MultiplexedConnection, StoreError> {
        let ConnectionAddr::Tcp(host, port) = info.addr() else {
            return Err(config("TLS needs a host and a port"));
        };
        let name = ServerName::try_from(host.clone())
            .map_err(|error| config("the Redis host is not a valid name").caused_by(error))?;
        let socket = TcpStream::connect((&**host, *port)).await;
        let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
        let socket = socket.map_err(|error| describe(error.into()))?;
        let (client, identity) = self.load()?;
        let handshake = TlsConnector::from(Arc::new(client)).connect(name, socket);
        let stream = handshake.await.map_err(|error| {
            let is_untrusted = matches!(
                error.get_ref().and_then(|inner| inner.downcast_ref()),
                Some(Error::InvalidCertificate(_))
            );
            let rejection = identity.explain_rejection(&error).filter(|_| !is_untrusted);
            let distrust = || {
                unavailable(format!(
                    "Redis: TLS failed: {error}; use the host that the certificate names, and \
                     ?cacert=PATH for a private or self-signed one"
                ))
            };
            rejection.unwrap_or_else(distrust).caused_by(error)
        })?;
        let start = async {
            let (connection, driver) =
                MultiplexedConnection::new_with_config(info.redis_settings(), stream, settings)
                    .await?;
            tokio::spawn(driver);
            // In TLS 1.3 the server judges our certificate after our side of the handshake has ended.
            if identity.was_asked_for.load(Relaxed) {
                connection.send(redis::pipe().cmd("PING")).await?;
            }
            Ok(connection)
        };
        start.await.map_err(|error: RedisError| match identity.explain_rejection(&error) {
            Some(rejection) if error.is_io_error() => rejection.caused_by(error),
            _ => describe(error),
        })
    }
}

fn read_certificates(
    parameter: &str,
    path: &str,
) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|error| {
        config(format!("cannot read the {parameter} file {path:?}: {error}")).caused_by(error)
    })
}

fn read_key(
    cert: &str,
    key: &str,
    provider: &CryptoProvider,
) -> Result<Arc<CertifiedKey>, StoreError> {
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| {
        // A parser's message may quote a line of the key.
        let cause = match error {
            pem::Error::Io(error) => error.to_string(),
            _ => "it has no unencrypted private key in PEM".into(),
        };
        config(format!("cannot read the key file {key:?}: {cause}"))
    })?;
    let pair = CertifiedKey::from_der(read_certificates("cert", cert)?, private, provider);
    pair.map(Arc::new).map_err(|error| {
        config(format!("{cert:?} and {key:?} are not a certificate and its key: {error}"))
    })
}

/// The client certificate of one connection, if the URL names one.
#[derive(Debug)]
struct Identity {
    key: Option<Arc<CertifiedKey>>,
    was_asked_for: AtomicBool,
}

impl Identity {
    /// A server that rejects a client only hangs up. `None` if it did not ask for a certificate.
    fn explain_rejection(&self, error: &dyn Display) -> Option<StoreError> {
        let remedy = match self.key {
            Some(_) => "check that it is current, and signed by a CA that the server trusts",
            None => "give one with ?cert=PATH&key=PATH",
        };
        let cause = "the server asked for a client certificate and then hung up";
        let message = format!("Redis: {cause} ({error}); {remedy}");
        self.was_asked_for.load(Relaxed).then(|| unavailable(message))
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked_for.store(true, Relaxed);
        self.key.clone()
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}

/// The usual check of a certificate, with two more ways to pass.
#[derive(Debug)]
struct Verifier {
    chain: Arc<WebPkiServerVerifier>,
    /// A server may show one of the user's own certificates, which is how self-signed ones pass.
    given: Vec<CertificateDer<'static>>,
    /// A server that a Cluster or a Sentinel announces by its address may be certified under a name in the URL.
    names: Vec<ServerName<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.given.contains(certificate) {
            return Ok(ServerCertVerified::assertion());
        }
        let verify =
            |name| self.chain.verify_server_cert(certificate, intermediates, name, ocsp, now);
        verify(name).or_else(|error| match name {
            ServerName::IpAddress(_) => self.names.iter().flat_map(verify).next().ok_or(error),
            _ => Err(error),
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain.supported_verify_schemes()
    }
}
