# Model-written queries on unrelated subjects, so that most are out of domain for any one dataset.
People and outdoors:
  - children playing in a fountain
  - a cyclist on a mountain road
  - two friends laughing at a picnic
  - a crowd at a night concert
  - a runner crossing the finish line
  - wedding guests dancing
  - a dog chasing a ball on the beach
  - an old man fishing from a pier
  - a family building a snowman
  - a climber resting on a ledge
Products:
  - stainless steel electric kettle
  - women's suede ankle boots, size 38
  - wireless noise-cancelling headphones
  - 18V cordless drill with two batteries
  - rose gold wristwatch
  - mid-century walnut sideboard
  - USB-C to HDMI adapter
  - organic cotton duvet cover in sage green
  - matte lipstick
  - folding pushchair with a rain hood
Food:
  - a bowl of ramen with a soft egg
  - sourdough loaf
  - grilled octopus with lemon
  - a tray of pistachio baklava
  - espresso with thick crema
  - vegetable biryani in a copper pot
  - sliced dragon fruit
  - tacos al pastor on a paper plate
  - a wedge of blue cheese
  - chocolate soufflé
Documents and screens:
  - a scanned invoice with a red stamp
  - bar chart of quarterly revenue
  - handwritten lecture notes
  - screenshot of a login form
  - a flowchart with decision boxes
  - floor plan of a small flat
  - a boarding pass with a QR code
  - source code in a dark editor
  - a metro map
  - sheet music for piano
Science and medicine:
  - chest X-ray with a broken rib
  - stained tissue under a microscope
  - MRI slice of a brain
  - bacterial colonies in a petri dish
  - a spiral galaxy
  - satellite view of a river delta
  - ultrasound scan
  - ball-and-stick model of a molecule
  - a trilobite fossil
  - thermal image of a house
Industry and vehicles:
  - a cracked weld on a steel pipe
  - container ship at a crane terminal
  - robot arm on an assembly line
  - a burnt capacitor on a circuit board
  - combine harvester
  - dented rear bumper
  - wind turbines offshore
  - a forklift lifting pallets
  - the cockpit of an airliner
  - corroded valve
Plants and wildlife:
  - a kingfisher diving
  - leaves with powdery mildew
  - fly agaric in moss
  - a herd of wildebeest
  - jellyfish in dark water
  - a flowering saguaro cactus
  - praying mantis
  - a snow leopard on a rock
  - lichen on birch bark
  - a monarch caterpillar
Art and places:
  - an impressionist painting of water lilies
  - gothic cathedral with flying buttresses
  - pixel art spaceship
  - a marble bust
  - the Taj Mahal at sunrise
  - a woodblock print of a wave
  - brutalist concrete stairwell
  - a minimalist logo of a fox
  - Persian carpet pattern
  - a charcoal sketch of hands
