//! The parts of a server's certificate that libpq goes by, and that webpki keeps to itself or
//! refuses to read. PostgreSQL's manual makes certificates of X.509 version 1, with the host in
//! the common name.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use ring::digest;
use rustls::pki_types::{SignatureVerificationAlgorithm, UnixTime};
use yasna::Tag;
use yasna::models::TaggedDerValue as Value;
use yasna::tags::TAG_BOOLEAN;

/// Object identifiers, as encoded.
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const ALTERNATIVE_NAMES: &[u8] = &[0x55, 29, 17];
const KEY_USAGE: &[u8] = &[0x55, 29, 15];
const BASIC_CONSTRAINTS: &[u8] = &[0x55, 29, 19];
const NAME_CONSTRAINTS: &[u8] = &[0x55, 29, 30];
const POLICIES: &[u8] = &[0x55, 29, 32];
const PURPOSES: &[u8] = &[0x55, 29, 37];
const SERVER_PURPOSE: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];
/// Those of RSA and ECDSA signatures, each with one more number for the hash.
const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1];
const ECDSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3];

/// Bits of the key usage: to sign certificates, and any that a TLS handshake can use.
const SIGNS_CERTIFICATES: u8 = 0x04;
const SHAKES_HANDS: u8 = 0xa8;

pub struct Certificate {
    /// The signed part, as encoded.
    signed: Vec<u8>,
    algorithm: Value,
    signature: Value,
    pub is_version_1: bool,
    issuer: Value,
    validity: Vec<Value>,
    subject: Value,
    key: Value,
    extensions: Vec<Value>,
}

fn encode(value: &Value) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_tagged_der(value))
}

/// The values within a constructed one. A damaged one has none.
fn parts(value: &Value) -> Vec<Value> {
    let sequence = yasna::construct_der(|writer| {
        writer.write_sequence(|sequence| sequence.next().write_der(value.value()));
    });
    yasna::parse_der(&sequence, |reader| {
        reader.collect_sequence_of(|part| part.read_tagged_der())
    })
    .unwrap_or_default()
}

/// The last parts of those of `sequences` that start with this object identifier.
fn values_of(identifier: &[u8], sequences: &[Value]) -> Vec<Value> {
    let sequences = sequences.iter().map(parts);
    let wanted = sequences.filter(|parts| parts.first().is_some_and(|id| id.value() == identifier));
    wanted.filter_map(|mut parts| parts.pop()).collect()
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let whole = yasna::parse_der(der, |reader| reader.read_tagged_der()).ok()?;
        let [signed, algorithm, signature] = parts(&whole).try_into().ok()?;
        let fields = parts(&signed);
        let is_version_1 = fields.first()?.tag() != Tag::context(0);
        let [
            _serial,
            _algorithm,
            issuer,
            validity,
            subject,
            key,
            rest @ ..,
        ] = &fields[usize::from(!is_version_1)..]
        else {
            return None;
        };
        let extensions = rest.iter().filter(|field| field.tag() == Tag::context(3));
        Some(Self {
            signed: encode(&signed),
            algorithm,
            signature,
            is_version_1,
            issuer: issuer.clone(),
            validity: parts(validity),
            subject: subject.clone(),
            key: key.clone(),
            extensions: (extensions.flat_map(parts).flat_map(|list| parts(&list))).collect(),
        })
    }

    /// The SubjectPublicKeyInfo.
    pub fn public_key(&self) -> Vec<u8> {
        encode(&self.key)
    }

    /// Whether one of `algorithms` finds that this certificate's key has signed `message`.
    pub fn has_signed<'a>(
        &self,
        message: &[u8],
        signature: &[u8],
        mut algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    ) -> bool {
        let [kind, key] = &parts(&self.key)[..] else {
            return false;
        };
        algorithms.any(|algorithm| {
            *algorithm.public_key_alg_id() == *kind.value()
                && (algorithm.verify_signature(bits(key), message, signature)).is_ok()
        })
    }

    pub fn has_issued(
        &self,
        other: &Self,
        algorithms: &[&'static dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let named = (algorithms.iter())
            .filter(|algorithm| *algorithm.signature_alg_id() == *other.algorithm.value());
        self.subject == other.issuer
            && self.has_signed(&other.signed, bits(&other.signature), named)
    }

    pub fn is_valid_at(&self, now: UnixTime) -> bool {
        let now = UNIX_EPOCH + Duration::from_secs(now.as_secs());
        let now = humantime::format_rfc3339_seconds(now).to_string();
        let now = now.replace(['-', 'T', ':'], "").into_bytes();
        let with_century = |time: &Value| match time.value() {
            short @ [b'0'..=b'4', ..] if short.len() < now.len() => [b"20", short].concat(),
            short if short.len() < now.len() => [b"19", short].concat(),
            long => long.to_vec(),
        };
        matches!(&self.validity[..], [from, to] if with_century(from) <= now && now <= with_century(to))
    }

    /// The names and addresses that count for `host`. The common name does only if there is no
    /// alternative name of the host's kind.
    pub fn names_for(&self, host: &str) -> Vec<String> {
        let alternatives = self.extension(ALTERNATIVE_NAMES).unwrap_or_default();
        let (mut names, mut addresses) = (Vec::new(), Vec::new());
        for name in alternatives {
            if name.tag() == Tag::context(2) {
                names.push(text(&name));
            } else if name.tag() == Tag::context(7) {
                let four = <[u8; 4]>::try_from(name.value()).map(IpAddr::from);
                let any = four.or_else(|_| <[u8; 16]>::try_from(name.value()).map(IpAddr::from));
                addresses.extend(any.map(|address| address.to_string()));
            }
        }
        let of_its_kind = host.parse::<IpAddr>().map_or(&names, |_| &addresses);
        if of_its_kind.is_empty() {
            names.extend(self.common_name());
        }
        [names, addresses].concat()
    }

    pub fn common_name(&self) -> Option<String> {
        let attributes = Vec::from_iter(parts(&self.subject).iter().flat_map(parts));
        values_of(COMMON_NAME, &attributes).first().map(text)
    }

    pub fn is_self_issued(&self) -> bool {
        self.subject == self.issuer
    }

    /// The parts of an extension that is a sequence.
    fn extension(&self, identifier: &[u8]) -> Option<Vec<Value>> {
        let wrapped = values_of(identifier, &self.extensions).pop()?;
        Some(parts(&wrapped).iter().flat_map(parts).collect())
    }

    /// `None` if the certificate does not limit its key's usage.
    fn allows_usage(&self, wanted: u8) -> Option<bool> {
        let usage = parts(&values_of(KEY_USAGE, &self.extensions).pop()?).pop();
        Some(usage.is_some_and(|it| bits(&it).first().is_some_and(|byte| byte & wanted != 0)))
    }

    pub fn may_shake_hands(&self) -> bool {
        self.allows_usage(SHAKES_HANDS) != Some(false)
    }

    pub fn is_for_servers(&self) -> bool {
        (self.extension(PURPOSES))
            .is_none_or(|all| all.iter().any(|it| it.value() == SERVER_PURPOSE))
    }

    /// As in OpenSSL, an old root may do without basic constraints.
    pub fn is_authority(&self, is_root: bool) -> bool {
        let usage = self.allows_usage(SIGNS_CERTIFICATES);
        let is_true = |flag: &Value| flag.tag() == TAG_BOOLEAN && flag.value() == [0xff];
        match self.extension(BASIC_CONSTRAINTS) {
            Some(fields) => fields.first().is_some_and(is_true) && usage != Some(false),
            None => is_root && usage.unwrap_or(self.is_version_1),
        }
    }

    /// How many authorities may stand below this one.
    pub fn path_length(&self) -> Option<usize> {
        let fields = self.extension(BASIC_CONSTRAINTS)?;
        let digits = fields.get(1)?.value().iter();
        Some(digits.fold(0, |sum: usize, digit| {
            sum.saturating_mul(256) | usize::from(*digit)
        }))
    }

    /// Whether it has name constraints, or a critical extension that no method here reads.
    pub fn has_further_constraints(&self) -> bool {
        let known = [
            KEY_USAGE,
            BASIC_CONSTRAINTS,
            PURPOSES,
            POLICIES,
            ALTERNATIVE_NAMES,
        ];
        let is_unknown = |fields: Vec<Value>| matches!(&fields[..], [id, _critical, _] if !known.contains(&id.value()));
        self.extension(NAME_CONSTRAINTS).is_some()
            || self.extensions.iter().map(parts).any(is_unknown)
    }

    /// The common name, if name constraints apply to it: it has the form of a host's name, and
    /// there is no alternative name of that kind.
    pub fn constrained_common_name(&self) -> Option<String> {
        let alternatives = self.extension(ALTERNATIVE_NAMES).unwrap_or_default();
        let has_host = alternatives.iter().any(|it| it.tag() == Tag::context(2));
        (self.common_name()).filter(|name| !has_host && name.contains('.') && !name.contains(' '))
    }

    /// Whether this authority's name constraints let it vouch for `host`.
    pub fn permits(&self, host: &str) -> bool {
        let lists = self.extension(NAME_CONSTRAINTS).unwrap_or_default();
        let [permitted, excluded] = [0, 1].map(|tag| {
            let lists = lists.iter().filter(|list| list.tag() == Tag::context(tag));
            let bases = lists.flat_map(parts).flat_map(|subtree| parts(&subtree));
            Vec::from_iter(bases.filter(|base| base.tag() == Tag::context(2)))
        });
        let host = host.to_ascii_lowercase();
        let covers = |domain: &Value| {
            let domain = text(domain).to_ascii_lowercase();
            host.strip_suffix(&domain).is_some_and(|rest| {
                rest.is_empty()
                    || rest.ends_with('.')
                    || domain.is_empty()
                    || domain.starts_with('.')
            })
        };
        (permitted.is_empty() || permitted.iter().any(covers)) && !excluded.iter().any(covers)
    }

    /// RFC 5929's `tls-server-end-point`: the hash of the certificate, by its signature's function.
    pub fn binding_hash(&self, der: &[u8]) -> Option<Vec<u8>> {
        let identifier = parts(&self.algorithm).into_iter().next()?;
        let function = match identifier.value().split_last()? {
            (4 | 5 | 11, RSA) | (2, ECDSA) => &digest::SHA256,
            (12, RSA) | (3, ECDSA) => &digest::SHA384,
            (13, RSA) | (4, ECDSA) => &digest::SHA512,
            _ => return None,
        };
        Some(digest::digest(function, der).as_ref().to_vec())
    }
}

fn text(name: &Value) -> String {
    String::from_utf8_lossy(name.value()).into_owned()
}

/// A BIT STRING's bytes, without its count of unused bits.
fn bits(value: &Value) -> &[u8] {
    value.value().get(1..).unwrap_or_default()
}
