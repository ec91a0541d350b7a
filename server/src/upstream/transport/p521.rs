//! ECDSA on the curve P-521, which Go has and ring lacks.

use std::sync::{Arc, LazyLock};

use p521::{
    SecretKey,
    ecdsa::{
        self, DerSignature, VerifyingKey,
        signature::{Signer as _, hazmat::PrehashVerifier},
    },
    pkcs8::{DecodePrivateKey, EncodePublicKey},
};
use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer, alg_id,
    },
    sign::{Signer, SigningKey},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;

/// ring's algorithms, and the verification of P-521 signatures.
pub(super) static PROVIDER: LazyLock<CryptoProvider> = LazyLock::new(|| {
    const VERIFIERS: &[&dyn SignatureVerificationAlgorithm] =
        &[&Verifier::Sha512, &Verifier::Sha384, &Verifier::Sha256];
    #[allow(deprecated, reason = "for its lack of post-quantum key exchange")]
    let ring = rustls::crypto::ring::default_provider();
    let WebPkiSupportedAlgorithms { all, mapping } = ring.signature_verification_algorithms;
    let signature_verification_algorithms = WebPkiSupportedAlgorithms {
        all: [all, VERIFIERS].concat().leak(),
        mapping: [mapping, &[(SCHEME, &VERIFIERS[..1])]].concat().leak(),
    };
    CryptoProvider { signature_verification_algorithms, ..ring }
});

#[derive(Clone, Debug)]
pub(super) struct Key(ecdsa::SigningKey);

impl Key {
    /// `None` if it is a key of another type.
    pub fn load(der: &PrivateKeyDer) -> Option<Arc<dyn SigningKey>> {
        let der = der.secret_der();
        let key = SecretKey::from_pkcs8_der(der).or_else(|_| SecretKey::from_sec1_der(der)).ok()?;
        Some(Arc::new(Self(key.into())))
    }
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let der = p521::PublicKey::from(self.0.verifying_key()).to_public_key_der().ok()?;
        Some(der.into_vec().into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signed: Result<DerSignature, _> = self.0.try_sign(message);
        let signature = signed.map_err(|error| rustls::Error::General(error.to_string()))?;
        Ok(signature.as_bytes().into())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}

/// A handshake is signed with SHA-512, but a certificate with any of these.
#[derive(Debug)]
enum Verifier {
    Sha256,
    Sha384,
    Sha512,
}

impl SignatureVerificationAlgorithm for Verifier {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let digest = match self {
            Self::Sha256 => Sha256::digest(message).to_vec(),
            Self::Sha384 => Sha384::digest(message).to_vec(),
            Self::Sha512 => Sha512::digest(message).to_vec(),
        };
        // The crate refuses a digest under half the curve's size. Leading zeros keep its value.
        let mut padded = [0; 64];
        let start = padded.len() - digest.len();
        padded[start..].copy_from_slice(&digest);
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = DerSignature::from_bytes(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(&padded, &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            Self::Sha256 => alg_id::ECDSA_SHA256,
            Self::Sha384 => alg_id::ECDSA_SHA384,
            Self::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}
