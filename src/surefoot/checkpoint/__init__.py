"""Live state to tensors and JSON, and back; saving in the background; import and export."""
