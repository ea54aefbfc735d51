//! Sets rustls up to check a server as libpq does.

use std::io::{self, Read};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::certificate::Certificate;
use super::chain;
use crate::files::{Opened, TlsFiles};
use crate::{ConnectionString, SslMode, error};

pub fn config(string: &ConnectionString, files: TlsFiles) -> io::Result<ClientConfig> {
    #[expect(deprecated, reason = "it lacks only post-quantum algorithms")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = Verifier {
        roots: (files.roots.map(|file| read(file, "certificate"))).transpose()?,
        checks_name: string.ssl_mode() == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let mut versions = Vec::new();
    if string.get("ssl_max_protocol_version") != Some("TLSv1.2") {
        versions.push(&TLS13);
    }
    if string.get("ssl_min_protocol_version") != Some("TLSv1.3") {
        versions.push(&TLS12);
    }
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match files.identity {
        Some((certificate, key)) => {
            let key = read::<PrivateKeyDer<'_>>(key, "unencrypted private key")?.remove(0);
            let key = (provider.key_provider.load_private_key(key))
                .map_err(|cause| error(format!("`sslkey` can't be used: {cause}")))?;
            let identity = CertifiedKey::new(read(certificate, "certificate")?, key);
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = string.get("sslsni") != Some("0");
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok(config)
}

fn read<T: PemObject>(Opened { path, mut file }: Opened, what: &str) -> io::Result<Vec<T>> {
    let (mut bytes, path) = (Vec::new(), path.display());
    file.read_to_end(&mut bytes)
        .map_err(|cause| error(format!("can't read {path}: {cause}")))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let items: Option<Vec<T>> = T::pem_slice_iter(text).map(Result::ok).collect();
    (items.filter(|items| !items.is_empty()))
        .ok_or_else(|| error(format!("{path} holds no {what} in PEM form")))
}

/// Puts a failed handshake in the words of the connection string.
pub fn describe(failure: io::Error) -> io::Error {
    match failure.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::General(message)) => error(message),
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            error(crate::UNKNOWN_ISSUER)
        }
        _ => error(format!("TLS failed: {failure}")),
    }
}

#[derive(Debug)]
struct Verifier {
    /// Without them, any certificate will do.
    roots: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::parse(der).ok_or(CertificateError::BadEncoding.into())
}

/// A leading `*` stands for one label.
fn name_matches(name: &str, host: &str) -> bool {
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, hosts_domain))) => domain.eq_ignore_ascii_case(hosts_domain),
        _ => name.eq_ignore_ascii_case(host),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            chain::check(roots, certificate, intermediates, now, self.algorithms.all)?;
        }
        let host = host.to_str();
        let names = parse(certificate)?.names_for(&host);
        if self.checks_name && !names.iter().any(|name| name_matches(name, &host)) {
            return Err(Error::General(format!(
                "the server's certificate is for {names:?} and not for {host}; put one of its names in `host`"
            )));
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let schemes = self.algorithms.mapping.iter();
        let of_scheme = schemes.filter(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        match parse(certificate)?.has_signed(message, signed.signature(), algorithms) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.public_key().into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::name_matches;

    #[test]
    fn a_wildcard_stands_for_exactly_one_label() {
        assert!(name_matches("*.db.example", "One.DB.example"));
        for host in ["db.example", "a.b.db.example", "one.db.example.org", "db"] {
            assert!(!name_matches("*.db.example", host), "{host}");
        }
    }
}
