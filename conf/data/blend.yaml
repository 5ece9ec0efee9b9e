# Add each source by name: '+data.sources.web={kind: text, path: web/, weight: 3}'
kind: blend
