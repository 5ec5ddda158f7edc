//! Sets up rustls from libpq's `ssl` options.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_store::StoreError;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, SupportedProtocolVersion,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    version::{TLS12, TLS13},
};

use crate::options::{Options, refusal};

/// Takes the options that concern TLS, and leaves an `sslmode` that tokio-postgres knows.
pub(crate) fn configure(
    options: &mut Options,
    home: Option<&Path>,
) -> Result<ClientConfig, StoreError> {
    let root = options.take("sslrootcert");
    let default_mode = if root.as_deref() == Some("system") { "verify-full" } else { "prefer" };
    let mode = options.take("sslmode").unwrap_or_else(|| default_mode.into());
    let negotiation = match mode.as_str() {
        "disable" => "disable",
        "allow" | "prefer" => "prefer",
        "require" | "verify-ca" | "verify-full" => "require",
        _ => {
            return Err(refusal(
                "sslmode",
                "must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    options.set("sslmode", negotiation);
    let usual_file =
        |name| home.map(|home| home.join(".postgresql").join(name)).filter(|f| f.exists());

    #[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
    let provider = Arc::new(crypto::ring::default_provider());
    let root_file = match root.as_deref() {
        Some("system") => None,
        Some(file) => Some(PathBuf::from(file)),
        None => usual_file("root.crt").filter(|_| negotiation == "require"),
    };
    let (roots, checks_name) = match root_file {
        _ if mode == "disable" => (None, false),
        Some(file) => (Some(certificates("sslrootcert", &file)?), mode == "verify-full"),
        // Anyone can get a certificate from a public authority, so only its name proves anything.
        None if root.is_some() || mode.starts_with("verify") => (Some(system_roots()), true),
        None => (None, false),
    };
    let roots = roots.map(|certificates| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        roots
    });
    let verifier =
        Verifier { roots, checks_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions(options)?)
        .map_err(|error| {
            refusal("ssl_max_protocol_version", format!("leaves no version: {error}"))
        })?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));

    let mut file =
        |option, usual| options.take(option).map(PathBuf::from).or_else(|| usual_file(usual));
    let (certificate, key) = (file("sslcert", "postgresql.crt"), file("sslkey", "postgresql.key"));
    let sends_certificate = match options.take("sslcertmode").as_deref() {
        None | Some("allow") => mode != "disable",
        Some("disable") => false,
        Some(_) => return Err(refusal("sslcertmode", "must be allow or disable")),
    };
    let mut config = match certificate.filter(|_| sends_certificate) {
        None => builder.with_no_client_auth(),
        Some(certificate) => {
            let key =
                key.ok_or_else(|| refusal("sslkey", "is needed with a client certificate"))?;
            let bad_key =
                |why: String| refusal("sslkey", format!("names {}: {why}", key.display()));
            let private = PrivateKeyDer::from_pem_file(&key).map_err(|error| {
                bad_key(format!("no unencrypted key was read from it ({error})"))
            })?;
            let chain = certificates("sslcert", &certificate)?;
            builder
                .with_client_auth_cert(chain, private)
                .map_err(|error| bad_key(error.to_string()))?
        }
    };
    config.enable_sni = options.take("sslsni").as_deref() != Some("0");
    if options.get("sslnegotiation") == Some("direct") {
        config.alpn_protocols = vec![b"postgresql".to_vec()];
    }
    Ok(config)
}

fn versions(options: &mut Options) -> Result<Vec<&'static SupportedProtocolVersion>, StoreError> {
    let mut bound = |option| {
        let known = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
        let minor = |name: String| known.iter().position(|known| known.eq_ignore_ascii_case(&name));
        let unknown = || refusal(option, "must be a version such as TLSv1.3");
        options.take(option).map(|name| minor(name).ok_or_else(unknown)).transpose()
    };
    let lowest = bound("ssl_min_protocol_version")?.unwrap_or(0);
    let allowed = lowest..=bound("ssl_max_protocol_version")?.unwrap_or(usize::MAX);
    let versions = [(2, &TLS12), (3, &TLS13)].into_iter();
    Ok(versions.filter(|(minor, _)| allowed.contains(minor)).map(|(_, version)| version).collect())
}

fn certificates(option: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let unusable = |why: String| refusal(option, format!("names {}: {why}", file.display()));
    let certificates: Vec<_> = CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .map_err(|error| unusable(error.to_string()))?;
    if certificates.is_empty() {
        return Err(unusable("it holds no certificate in PEM".into()));
    }
    Ok(certificates)
}

fn system_roots() -> Vec<CertificateDer<'static>> {
    let loaded = rustls_native_certs::load_native_certs();
    for error in loaded.errors {
        tracing::debug!(%error, "some of the system's root certificates were not read");
    }
    loaded.certs
}

/// PostgreSQL's weaker modes encrypt without checking who the server is, or check only its issuer.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let (parsed, algorithms) =
                (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                algorithms,
            )?;
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
