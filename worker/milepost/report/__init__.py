"""The HTML page of `milepost report`: `facts` gathers what it shows, and `page` renders that."""
