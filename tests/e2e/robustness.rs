//! A short run of the robustness suite.
