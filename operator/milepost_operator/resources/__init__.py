"""The models of the custom resources beyond the policy's spec, and the CRDs that are generated from them."""
