//! Agent files, skills and settings.
